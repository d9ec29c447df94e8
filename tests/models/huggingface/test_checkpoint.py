"""Loading Hugging Face checkpoints: revisions, tokenizers, and the rejection of code from the Hub."""

import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file
from transformers import AutoConfig, AutoModelForSeq2SeqLM, ByT5Tokenizer, GPT2LMHeadModel
from transformers.integrations import hub_kernels

import nextword_bench as nb
from nextword_bench.models import digests
from nextword_bench.models.huggingface import hub
from nextword_bench.models.loader import load_model


@pytest.fixture
def checkpoint(get_tiny_model, tmp_path):
    return shutil.copytree(get_tiny_model(), tmp_path / "model")


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_bytes()) | values))


def get_revision(directory):
    return load_model(str(directory), "cpu", "float32").info.revision


@pytest.mark.parametrize("is_digest_cached", [False, True])
def test_revision_changes_with_one_weight_or_tokenizer(checkpoint, monkeypatch, is_digest_cached):
    if is_digest_cached:
        monkeypatch.setattr(digests, "_MIN_CACHED_BYTES", 0)
        monkeypatch.setattr(digests, "_MIN_CACHED_AGE_S", 0)
    revisions = [get_revision(checkpoint)]
    (checkpoint / "trainer_state.json").write_text("{}")
    assert get_revision(checkpoint) == revisions[0]
    weights = load_file(checkpoint / "model.safetensors")
    weights["transformer.wte.weight"][0, 0] += 1
    save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
    revisions.append(get_revision(checkpoint))
    update_json(checkpoint / "tokenizer.json", normalizer={"type": "Lowercase"})
    assert len({*revisions, get_revision(checkpoint)}) == 3


@pytest.mark.parametrize(
    ("configured", "expected"),
    [("kernels-community/flash-attn2", "sdpa"), ("flash_attention_2", "sdpa"), ("eager", "eager")],
)
def test_config_cannot_select_hub_attention_kernel(checkpoint, configured, expected):
    update_json(checkpoint / "config.json", attn_implementation=configured)
    model = load_model(str(checkpoint), "cpu", "float32")
    assert (model.info.attention_implementation, model.module.use_kernels) == (expected, False)


def test_architecture_cannot_fetch_hub_kernel(checkpoint, monkeypatch):
    monkeypatch.setattr(hub_kernels, "get_kernel_hub", lambda *args, **kwargs: pytest.fail("fetched"))
    monkeypatch.setattr(GPT2LMHeadModel, "post_init", lambda self: hub_kernels.get_kernel("some/kernel"))
    with pytest.raises(nb.UsageError, match=r"needs a kernel from the Hub \(some/kernel\)"):
        nb.load(checkpoint)


def test_quantization_that_needs_hub_kernel_is_refused(checkpoint):
    update_json(checkpoint / "config.json", quantization_config={"quant_method": "eetq"})
    with pytest.raises(nb.UsageError, match="needs a kernel from the Hub"):
        nb.load(checkpoint)


def test_byt5_checkpoint_loads_without_vocabulary_file(tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 384}
    config = AutoConfig.for_model("t5", decoder_start_token_id=0, **sizes)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    ByT5Tokenizer().save_pretrained(tmp_path)
    (completion,) = nb.load(tmp_path).generate("héllo", 3, ignore_eos=True)
    assert len(completion.tokens) == 3


@pytest.mark.parametrize("is_cached", [False, True])
def test_chat_template_is_downloaded(checkpoint, tmp_path, monkeypatch, is_cached):
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()

    def download_file(repository, name, revision=None):
        shutil.copy(checkpoint / name, snapshot)

    def download_snapshot(repository, allow_patterns, ignore_patterns=None):
        for path in checkpoint.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                download_file(repository, path.name)
        return snapshot

    if is_cached:
        download_snapshot("owner/model", ["*.json", "*.safetensors"])
    listing = [SimpleNamespace(path=path.name) for path in checkpoint.iterdir()]
    cached_config = str(Path(snapshot, "config.json")) if is_cached else None
    monkeypatch.setattr(hub, "try_to_load_from_cache", lambda *args: cached_config)
    monkeypatch.setattr(hub, "get_cached_repo_tree", lambda *args, **kwargs: listing)
    monkeypatch.setattr(hub, "snapshot_download", download_snapshot)
    monkeypatch.setattr(hub, "hf_hub_download", download_file)
    tokenizer = load_model("owner/model", "cpu", "float32").tokenizer.backend
    assert tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "Hi!"


@pytest.mark.parametrize(
    ("name", "advice"),
    [("ngarm3", "did you mean 'ngram3'"), ("lsmt", "did you mean 'lstm'"), ("owner/model", "check the name")],
)
def test_failed_download_suggests_similar_built_in_model(monkeypatch, name, advice):
    def fail_to_download(*args, **kwargs):
        raise OSError

    monkeypatch.setattr(hub, "snapshot_download", fail_to_download)
    with pytest.raises(nb.UsageError, match=advice):
        hub.locate_checkpoint(name)

"""Tests of the workloads of prompt files: chat templates, excluded prompts and prompt groups."""

import json
import shutil

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

import nextword_bench as nb
from nextword_bench.cli.main import main
from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.models.loader import load_model
from nextword_bench.report.charts import catalog
from nextword_bench.tasks.generate import GenerateDriver, build_generate_workload
from nextword_bench.tasks.prompt_variants import PromptHistory
from run_helpers import format_flags
from tiny_models import END

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.content == 'invalid' %}{{ raise_exception('no such content') }}{% endif %}"
    "<{{ message.role }}>{{ message.content }}|{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


@pytest.fixture(scope="module")
def chat_directory(get_tiny_model, tmp_path_factory):
    """A model whose tokenizer and chat template both add the begin token, as Llama's do."""
    directory = shutil.copytree(get_tiny_model("llama"), tmp_path_factory.mktemp("chat") / "model")
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def chat_model(chat_directory):
    return load_model(chat_directory, "cpu", "float32")


@pytest.fixture
def build_workload(chat_model, tmp_path):
    """Return a function from the rows of a prompt file and case flags to their workload."""

    def build(rows, model=chat_model, max_samples=10, **flags):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        flags |= {"model": "tiny", "prompts": tmp_path / "rows.jsonl", "new_tokens": 8}
        (case,) = expand_suite(read_suite(None, flags), ["cpu"], 1)
        return build_generate_workload(case, model, max_samples)

    return build


def make_row(content, system=None, **fields):
    messages = [{"role": "system", "content": system}] if system else []
    return {"messages": [*messages, {"role": "user", "content": content}], **fields}


def decode_pool(workload, model):
    """Return the texts of the pool, in the order of the file."""
    pairs = sorted(zip(workload.prompt_indices, workload.pool, strict=True))
    return [model.tokenizer.decode(tokens) for _, tokens in pairs]


def test_chat_has_template_tokens_and_one_begin_token(build_workload, chat_model):
    row = make_row("the cat sat", system="be a dog")
    workload = build_workload([row])
    backend = chat_model.tokenizer.backend
    assert backend.encode("the")[0] == 0
    assert workload.pool == [
        backend.apply_chat_template(row["messages"], add_generation_prompt=True).input_ids
    ]
    assert workload.pool[0].count(0) == 1
    assert workload.note == ""


def test_system_message_applies_only_to_chats_without_one(build_workload, chat_model):
    workload = build_workload([make_row("a"), make_row("b", system="own"), "plain"], system="default")
    assert decode_pool(workload, chat_model) == [
        f"{END}<system>default|<user>a|<assistant>",
        f"{END}<system>own|<user>b|<assistant>",
        f"{END}plain",
    ]


def test_system_message_without_chat_prompts_is_rejected(tmp_path):
    (tmp_path / "plain.txt").write_text("the cat")
    cases = expand_suite(read_suite(None, {"prompts": tmp_path / "plain.txt", "system": "a"}), ["cpu"], 1)
    with pytest.raises(nb.UsageError, match="--system applies only to chat prompts"):
        GenerateDriver().check_inputs(cases)


def test_model_without_template_gets_plain_text_and_note(build_workload, get_tiny_model):
    model = load_model(get_tiny_model(), "cpu", "float32")
    workload = build_workload([make_row("the cat", system="be a dog")], model)
    assert decode_pool(workload, model) == ["be a dog\n\nthe cat"]
    assert workload.note == "tiny has no chat template, so chat prompts are given as plain text"


@pytest.mark.parametrize("reverse", [False, True])
def test_variants_change_only_message_contents(build_workload, chat_model, reverse):
    workload = build_workload(
        [make_row("the cat sat"), make_row("A"), make_row("on a mat", system="be a dog")]
    )
    history = PromptHistory(chat_model.info.vocabulary_size)
    variants = set()
    for sample in range(12):
        item = workload.get_input(sample)
        (prompt,), (variant,) = item.prompts, history.make_variant(item, reverse).prompts
        content_indices = {index for span in item.content_spans[0] for index in span}
        template_tokens = [token for index, token in enumerate(variant) if index not in content_indices]
        system = "<system>|" if item.prompt_indices == (2,) else ""
        assert chat_model.tokenizer.decode(template_tokens) == f"{END}{system}<user>|<assistant>"
        assert len(variant) == len(prompt)
        assert variant[min(content_indices)] != prompt[min(content_indices)]  # no cached prefix has content
        variants.add(tuple(variant))
    assert len(variants - set(map(tuple, workload.pool))) == 12


def test_prompt_tokens_cut_message_and_keep_template(build_workload, chat_model):
    length = len(build_workload([make_row("123")]).pool[0])
    workload = build_workload([make_row("123456"), make_row("78")], prompt_tokens=length)
    assert decode_pool(workload, chat_model) == [f"{END}<user>{text}|<assistant>" for text in ("123", "78")]
    assert "cut the last message of 1 of the 2 prompts drawn" in workload.note
    with pytest.raises(nb.UsageError, match="raise --prompt-tokens"):
        build_workload([make_row("123")], prompt_tokens=length - 3)


def test_unusable_prompts_are_left_out_and_counted(build_workload):
    rows = [make_row("1" * length) for length in (*range(1, 41), 200, 300)]
    rows += [make_row("invalid"), {"messages": [{"role": "assistant", "content": "a"}]}]
    workload = build_workload(rows, max_samples=1)
    assert len(workload.pool) <= 4
    assert {0, 39} <= set(workload.prompt_indices) <= set(range(40))  # the shortest and the longest that fit
    assert workload.note.split("; ") == [
        "2 of 44 prompts left out: too long for tiny's 128 positions with 8 new tokens",
        "1 of 44 prompts left out: rejected by tiny's chat template (no such content)",
        "1 of 44 prompts left out: no user message before the first assistant turn",
    ]
    with pytest.raises(nb.UsageError, match=r"no prompt is usable: too long .* --prompt-tokens"):
        build_workload(rows[40:42])


def test_samples_cycle_through_groups_with_unmixed_batches(build_workload):
    kinds = ["common"] * 6 + ["rare"]
    rows = [make_row(f"row {index}", kind=kind) for index, kind in enumerate(kinds)]
    workload = build_workload([*rows, make_row("1" * 200, kind="long")], group_by="kind", batch=2)
    items = [workload.get_input(sample) for sample in range(workload.samples_per_pass)]
    assert workload.prompt_groups == ("common", "rare")
    assert sorted(index for item in items[::2] for index in item.prompt_indices) == list(range(6))
    assert [item.prompt_indices for item in items[1::2]] == [(6, 6)] * 3
    assert items[1].prompts[0] != items[1].prompts[1]
    assert "no usable prompt has the kind long" in workload.note


@pytest.mark.slow
def test_grouped_chat_run_reports_groups_without_storing_text(chat_directory, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(catalog, "draw_charts", lambda group: ())
    kinds = ["code", "code", "code", "math", "math"]
    rows = [make_row(f"confidential {index}", kind=kind) for index, kind in enumerate(kinds)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"prompts": tmp_path / "rows.jsonl", "group_by": "kind", "dtype": "auto", "samples": 2}
    flags = format_flags(model=chat_directory, device="cpu", threads=1, new_tokens=4, **settings)
    assert main(["run", *flags, "--system", "confidential", "--out", str(tmp_path / "out")]) == 0
    assert "\nmath " in capsys.readouterr().out

    table = nb.read(tmp_path / "out", wide=True)
    assert table.prompt_group.tolist() == ["", "code", "math"]
    assert (set(table.dtype), set(table.status)) == ({"float32"}, {"ok"})
    samples = nb.read_samples(tmp_path / "out").query("metric == 'prompt_index'")
    assert [kinds[int(index)] for index in samples.value] == samples.prompt_group.tolist() == kinds[2:4] * 2
    assert not any(b"confidential" in path.read_bytes() for path in (tmp_path / "out").iterdir())

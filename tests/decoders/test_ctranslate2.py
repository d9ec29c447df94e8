"""Tests of the `ctranslate2` decoder."""

import ctypes

import pytest
from safetensors.torch import load_file, save_file

import nextword_bench as nb
from decoder_checks import LONG_PROMPT
from nextword_bench.decoders.factory import make_decoder
from nextword_bench.errors import UnsupportedError
from nextword_bench.models.loader import load_model
from tiny_models import save_tiny_model

ctranslate2 = pytest.importorskip("ctranslate2", reason="needs the ctranslate2 extra")


@pytest.mark.parametrize(
    ("prompts", "keywords"),
    [
        ([LONG_PROMPT, "Hi", ""], {}),
        ([LONG_PROMPT, "Hi"], {"ignore_eos": True}),
        ([LONG_PROMPT, "Hi"], {"top_k": 1, "num_return_sequences": 2}),
        ([LONG_PROMPT, "Hi", "a"], {"num_beams": 3, "num_return_sequences": 2, "ignore_eos": True}),
    ],
)
def test_tokens_match_generate(get_tiny_model, prompts, keywords):
    expected = nb.load(get_tiny_model(), "hf").generate(prompts, 12, **keywords)
    assert nb.load(get_tiny_model(), "ctranslate2").generate(prompts, 12, **keywords) == expected


def test_checkpoint_is_converted_once(get_tiny_model, monkeypatch):
    nb.load(get_tiny_model(), "ctranslate2")
    monkeypatch.delattr(ctranslate2.converters, "TransformersConverter")
    expected = nb.load(get_tiny_model()).generate("Hi", 3)
    assert nb.load(get_tiny_model(), "ctranslate2").generate("Hi", 3) == expected


def test_modified_checkpoint_is_converted_again(tmp_path):
    save_tiny_model("gpt2", tmp_path, n_embd=128)
    old_completions = nb.load(tmp_path, "ctranslate2").generate("Hi", 3)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    weights["transformer.wpe.weight"][:4] *= -9
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    new_completions = nb.load(tmp_path, "ctranslate2").generate("Hi", 3)
    assert old_completions != new_completions == nb.load(tmp_path).generate("Hi", 3)


def test_missing_cublas_12_is_unsupported(get_tiny_model, monkeypatch):
    def load_library(name, **keywords):
        raise OSError(f"{name}: cannot open shared object file")

    model = load_model(get_tiny_model(), "cpu", "float32")
    model.device = "cuda:0"
    monkeypatch.setattr(ctypes, "CDLL", load_library)
    with pytest.raises(UnsupportedError, match=r"libcublas\.so\.12|cublas64_12\.dll"):
        make_decoder("ctranslate2", model)


def test_unsupported_keyword_is_rejected(get_tiny_model):
    with pytest.raises(UnsupportedError, match="no repetition_penalty"):
        nb.load(get_tiny_model(), "ctranslate2").generate("Hi", 3, repetition_penalty=1.5)


def test_unsupported_architecture_is_rejected(get_tiny_model):
    with pytest.raises(UnsupportedError, match="cannot convert"):
        nb.load(get_tiny_model("mamba"), "ctranslate2")

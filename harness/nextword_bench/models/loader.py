"""Loading a model by name."""

from dataclasses import replace
from pathlib import Path

from nextword_bench.config import devices
from nextword_bench.errors import UnsupportedError, UsageError
from nextword_bench.models.dtypes import resolve_dtype
from nextword_bench.models.names import (
    BUILT_IN_MODELS,
    TrainedModel,
    check_model_name,
    is_arpa_file,
    is_local_model,
    is_trained_model,
)
from nextword_bench.models.protocol import Model
from nextword_bench.system.paths import expand_user

# A model family imports only the libraries that it needs: transformers alone takes seconds to import.
lazy from nextword_bench.models.custom.loader import load_custom_model
lazy from nextword_bench.models.custom.tokenizer import TokenizerSource
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel
lazy from nextword_bench.models.huggingface.checkpoint import load_checkpoint
lazy from nextword_bench.models.huggingface.encoder_decoder import HuggingFaceSeq2SeqModel
lazy from nextword_bench.models.lstm.model import LstmModel
lazy from nextword_bench.models.ngram.builtin import get_built_in_directory
lazy from nextword_bench.models.ngram.model import load_arpa_model, load_ngram_model
lazy from nextword_bench.models.storage import ModelDirectory

_BUILT_IN_LSTM_DIRECTORY = Path(__file__).parent / "lstm" / "builtin"


def load_model(name: str, device: str, dtype: str, tokenizer: str | None = None) -> Model:
    """Load the model that `name` identifies: a built-in name, a path, a Hugging Face id or `FILE.py:NAME`.

    Only the last takes a `tokenizer`.
    """
    devices.check_device_and_dtype(device, dtype)
    devices.select_device(device)
    dtype = resolve_dtype(name, dtype)
    check_model_name(name, tokenizer)
    if is_local_model(name) and devices.is_auto_device(device):
        raise UnsupportedError(f"{device} spreads Hugging Face models only; give {name} one --device")
    if tokenizer:
        return load_custom_model(name, _load_tokenizer(tokenizer), device, dtype)
    if is_trained_model(name):
        return load_trained_model(name, device, dtype)

    checkpoint = load_checkpoint(name, device, dtype)
    model_class = HuggingFaceSeq2SeqModel if checkpoint.module.config.is_encoder_decoder else HuggingFaceModel
    model = model_class(checkpoint)
    model.info = replace(model.info, attention_implementation=model.config._attn_implementation or "")
    return model


def load_trained_model(name: str, device: str = "cpu", dtype: str = "float32") -> TrainedModel:
    """Load a built-in model, a directory written by `train`, or an ARPA file.

    A built-in name takes precedence over a directory of the same name; `./NAME` selects the directory.
    """
    if is_arpa_file(name):
        _check_ngram_device_and_dtype(name, device, dtype)
        return load_arpa_model(expand_user(name))
    if name in BUILT_IN_MODELS and name != "lstm":  # before it is trained
        _check_ngram_device_and_dtype(name, device, dtype)
    directory = _open_directory(name)
    if directory.kind == "lstm":
        return LstmModel(directory, device, dtype)
    if directory.kind == "ngram":
        _check_ngram_device_and_dtype(name, device, dtype)
        return load_ngram_model(directory)
    raise UsageError(f"{name} contains a model of unknown kind {directory.kind!r}; upgrade nextword-bench")


def _open_directory(name: str) -> ModelDirectory:
    if name == "lstm":
        return ModelDirectory.open(_BUILT_IN_LSTM_DIRECTORY)
    return ModelDirectory.open(get_built_in_directory(name) if name in BUILT_IN_MODELS else expand_user(name))


def _load_tokenizer(name: str) -> TokenizerSource:
    if is_trained_model(name) and not is_arpa_file(name):
        return TokenizerSource.from_trained(name, _open_directory(name).read_tokenizer())
    return TokenizerSource.from_pretrained(name)


def _check_ngram_device_and_dtype(name: str, device: str, dtype: str) -> None:
    if device != "cpu":
        raise UnsupportedError(f"{name} is an n-gram model, which runs on the cpu only; use --device cpu")
    if dtype != "float32":
        raise UnsupportedError(f"{name} is an n-gram model, whose table is float32; use --dtype float32")

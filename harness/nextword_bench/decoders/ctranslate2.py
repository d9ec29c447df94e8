"""The `ctranslate2` decoder. A checkpoint is converted once, into the user's cache directory."""

import ctypes
import json
import sys
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
lazy import ctranslate2

from nextword_bench.errors import UnsupportedError, format_install_hint
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.models.huggingface.causal import HuggingFaceModel
from nextword_bench.models.huggingface.checkpoint import disable_progress_bars
from nextword_bench.system.cache import get_or_build_directory

# CTranslate2 also has penalties and minimum lengths, but they count the prompt differently from `generate`.
_SUPPORTED_KEYWORDS = {
    "num_beams",
    "num_return_sequences",
    "length_penalty",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
}
_CONVERTED_FILES = ("config.json", "model.bin", "vocabulary.json")


class CTranslate2Decoder:
    """A decoder that runs a converted copy of the model in CTranslate2.

    It never calls `on_step`, because a callback would make the engine's threads wait for Python.
    """

    def __init__(self, model: HuggingFaceModel) -> None:
        try:
            version = ctranslate2.__version__  # resolves the lazy import
        except ImportError:
            hint = format_install_hint("ctranslate2")
            raise UnsupportedError(f"ctranslate2 is not installed; {hint}") from None
        device_type, _, index_text = model.device.partition(":")
        dtype = str(model.module.dtype).removeprefix("torch.")
        if model.module.config.is_encoder_decoder or model.placement or device_type not in ("cpu", "cuda"):
            raise UnsupportedError("ctranslate2 runs only causal models, on one CPU or CUDA device")
        if device_type == "cuda":
            _check_cublas()
        device_index = int(index_text or 0)
        if dtype not in ctranslate2.get_supported_compute_types(device_type, device_index):
            raise UnsupportedError(f"ctranslate2 has no {dtype} on this {device_type}; use float32")

        cache_key = f"ctranslate2/{model.info.revision}-{version}"
        directory = get_or_build_directory(cache_key, partial(_convert_checkpoint, model), _is_converted)
        self._token_names: list[str] = json.loads((directory / "vocabulary.json").read_bytes())
        self._generator = ctranslate2.Generator(
            str(directory),
            device_type,
            device_index=device_index,
            compute_type=dtype,
            intra_threads=torch.get_num_threads(),
        )

    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        _check_request(request)
        strategy = request.strategy
        if strategy.do_sample:
            request = request.repeat_rows(strategy.num_return_sequences)
        hypothesis_count = 1 if strategy.do_sample else strategy.num_return_sequences
        prompts = [request.get_prompt(row) for row in range(len(request.tokens))]
        results = self._generator.generate_batch(
            [[self._token_names[token] for token in prompt] for prompt in prompts],
            max_length=request.new_tokens,
            include_prompt_in_result=False,
            end_token=list(request.end_tokens),
            return_end_token=True,
            beam_size=strategy.num_beams,
            num_hypotheses=hypothesis_count,
            length_penalty=strategy.length_penalty if strategy.num_beams > 1 else 0,
            sampling_topk=strategy.top_k if strategy.do_sample else 1,
            sampling_topp=strategy.top_p,
            sampling_temperature=strategy.temperature,
        )
        continuations = [tokens for result in results for tokens in result.sequences_ids]
        return request.repeat_rows(hypothesis_count).append_continuations(continuations)


def _check_request(request: GenerationRequest) -> None:
    """Raise `UnsupportedError` if CTranslate2 would not handle `request` as `generate` does."""
    strategy = request.strategy
    unsupported_keywords = strategy.to_keywords().keys() - _SUPPORTED_KEYWORDS
    if unsupported_keywords:
        raise UnsupportedError(
            f"ctranslate2 has no {min(unsupported_keywords)} that means what generate's does"
        )
    if request.logits_processor is not None:
        raise UnsupportedError("ctranslate2 does not take logits_processor")
    if strategy.do_sample and strategy.num_beams > 1:
        raise UnsupportedError("ctranslate2's beam sampling differs from generate's")


def _check_cublas() -> None:
    """Raise `UnsupportedError` unless cuBLAS 12 can be loaded.

    CTranslate2 loads it at its first matrix product, and torch may provide only a later version.
    """
    library = "cublas64_12.dll" if sys.platform == "win32" else "libcublas.so.12"
    try:
        ctypes.CDLL(library, winmode=0)
    except OSError:
        raise UnsupportedError(
            f"ctranslate2 needs {library} on CUDA, which cannot be loaded; "
            "install cuBLAS 12 and put its directory on the library search path, or use --device cpu"
        ) from None


def _is_converted(directory: Path) -> bool:
    return all((directory / name).is_file() for name in _CONVERTED_FILES)


def _convert_checkpoint(model: HuggingFaceModel, output_directory: Path) -> None:
    try:
        with disable_progress_bars():
            converter = ctranslate2.converters.TransformersConverter(model.module.name_or_path)
            converter.convert(str(output_directory))
    except ValueError as error:
        cause = str(error).split(" (supported")[0]
        raise UnsupportedError(f"ctranslate2 cannot convert {model.name}: {cause}") from None

    # The converter writes null for a special token that the tokenizer lacks, and the engine cannot read
    # that. This decoder uses none of these tokens, so any placeholder will do.
    config_path = output_directory / "config.json"
    config = json.loads(config_path.read_bytes())
    for name in ("bos_token", "eos_token", "unk_token"):
        if config.get(name) is None:
            config[name] = model.tokenizer.backend.convert_ids_to_tokens(0)
    config_path.write_text(json.dumps(config), encoding="utf-8")

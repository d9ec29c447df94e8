"""Creation of a decoder from its name and a model."""

from collections.abc import Mapping
from typing import cast

from nextword_bench.config.parameters import DRAFT_MODEL_ARGUMENT
from nextword_bench.decoders.specs import DECODERS, check_decoder_name, get_decoder_spec, is_custom_decoder
from nextword_bench.errors import UnsupportedError
from nextword_bench.generation.request import Decoder
from nextword_bench.models.protocol import Model
lazy from nextword_bench.models.custom.model import CustomModel
lazy from nextword_bench.models.huggingface.causal import HuggingFaceModel  # transformers imports slowly


def make_decoder(name: str, model: Model, arguments: Mapping[str, object] | None = None) -> Decoder:
    """Create the decoder `name` for `model`. Raise `UnsupportedError` if it cannot run that model.

    `arguments` has the keywords of `--param`, `draft_model` and `record_metric`, as far as they apply.
    """
    check_decoder_name(name)
    spec = get_decoder_spec(name)
    is_custom_pair = is_custom_decoder(name) and isinstance(model, CustomModel)
    if not (spec.accepts_any_model or is_custom_pair or isinstance(model, HuggingFaceModel)):
        alternatives = " or ".join(other for other in DECODERS if DECODERS[other].accepts_any_model)
        if DRAFT_MODEL_ARGUMENT in spec.argument_names:
            raise UnsupportedError(
                f"{name} needs a Hugging Face model as --model, and not only as --draft-model; "
                f"use a custom decoder that takes {DRAFT_MODEL_ARGUMENT}, "
                f"or {alternatives} without --draft-model"
            )
        raise UnsupportedError(f"{name} needs a Hugging Face model; use {alternatives}")
    return spec.create(cast("HuggingFaceModel", model), **arguments or {})

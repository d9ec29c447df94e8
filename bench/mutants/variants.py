"""Exports each mutation decoder by its name, and as `NAME_tokens_only` without `logits_processor`."""

import inspect
from types import ModuleType

import correct
import faults

TOKENS_ONLY_SUFFIX = "_tokens_only"


def find_decoders(module: ModuleType) -> dict[str, type[correct.Cached]]:
    classes = (value for value in vars(module).values() if inspect.isclass(value))
    return {decoder.__name__: decoder for decoder in classes if issubclass(decoder, correct.Cached)}


CORRECT, FAULTY = find_decoders(correct), find_decoders(faults)


def __getattr__(name: str) -> type[correct.Cached]:
    decoder = (CORRECT | FAULTY).get(name.removesuffix(TOKENS_ONLY_SUFFIX))
    if decoder is None:
        raise AttributeError(name)
    return type(name, (decoder,), {"takes_logits_processor": not name.endswith(TOKENS_ONLY_SUFFIX)})

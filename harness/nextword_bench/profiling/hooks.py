"""Hooks that notify a listener when a decoder enters and exits its model, its cache or token selection."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple, Protocol
from unittest.mock import patch

import torch
from transformers import Cache, EncoderDecoderCache, PreTrainedModel

from nextword_bench import models, runtime
from nextword_bench.generation.beam_search import compute_beam_scores
from nextword_bench.generation.sequence_batch import SequenceBatch
from nextword_bench.measurement.counters import has_compiled
from nextword_bench.measurement.draft_model import is_draft_module
from nextword_bench.models.huggingface.causal import HuggingFaceState
from nextword_bench.models.protocol import DecodeState, DraftingDecodeState
from nextword_bench.runtime.static_model import StaticState

# A "module" may be a model without its head, or an encoder. A "pass" always returns logits.
Boundary = Literal["module", "pass", "compiled", "draft", "cache", "pick"]

_CACHE_METHOD_NAMES = (
    *("update", "update_conv_state", "update_recurrent_state"),
    *("reorder_cache", "crop", "batch_repeat_interleave", "batch_select_indices"),
)
# Under a guard, the code under test is another checkout's copy of this package. The references below
# therefore supply only names, which are looked up in that copy, and a renamed target fails on import.
_STATE_PACKAGE_PREFIXES = (f"{models.__name__}.", f"{runtime.__name__}.")
_BOUNDARY_BY_STATE_METHOD: dict[str, Boundary] = {
    DecodeState.forward_tokens.__name__: "pass",
    StaticState.decode_next_token.__name__: "pass",
    DraftingDecodeState.draft_tokens.__name__: "draft",
    DecodeState.select_rows.__name__: "cache",
    DraftingDecodeState.rollback_tokens.__name__: "cache",
}
# Before it calls the module, this method does what `generate` does between passes, and must count likewise.
_UNHOOKED_STATE_METHOD = HuggingFaceState.forward_tokens.__qualname__
# These select tokens partly in numpy, which a torch function mode does not intercept.
_TOKEN_SELECTION_FUNCTIONS: tuple[Callable[..., object], ...] = (
    SequenceBatch.select_next_tokens,
    compute_beam_scores,
)


class BoundaryListener(Protocol):
    """The receiver of the hooks' notifications, which are properly nested."""

    def enter_boundary(self, boundary: Boundary, arguments: tuple[Any, ...]) -> None: ...

    def exit_boundary(self, result: Any) -> None: ...


class _HookTarget(NamedTuple):
    owner: Any  # a class or a module
    attribute_name: str
    boundary: Boundary


class BoundaryHooks:
    """Installs the hooks, and forwards their notifications to the attached listener."""

    def __init__(self) -> None:
        self._listener: BoundaryListener | None = None
        self._listener_thread_id: int | None = None

    def hook_torch_compile(self) -> None:
        """Hook everything that `torch.compile` returns, for the rest of the process.

        The hook wraps the compiled code from outside, because a change inside it would cause a recompilation.
        """
        original_compile = torch.compile

        @wraps(original_compile)
        def compile_with_hook(model: Any = None, **options: Any) -> Any:
            if model is None:  # used as a decorator with arguments
                return lambda model: compile_with_hook(model, **options)
            compiled: Any = original_compile(model, **options)
            if not isinstance(compiled, torch.nn.Module):
                return self._wrap_function(compiled, "compiled")
            compiled.forward = self._wrap_function(compiled.forward, "compiled")
            return compiled

        torch.compile = compile_with_hook

    def hook_models(self, include_token_selection: bool = True) -> ExitStack:
        """Hook the models and caches that are imported now, until the returned stack is closed."""
        targets = [*_find_transformers_targets(), *_find_state_targets()]
        if include_token_selection:
            targets += _find_token_selection_targets()
        stack = ExitStack()
        for owner, attribute_name, boundary in targets:
            hooked_function = self._wrap_function(getattr(owner, attribute_name), boundary)
            stack.enter_context(patch.object(owner, attribute_name, hooked_function))
        return stack

    @contextmanager
    def attach_listener(self, listener: BoundaryListener) -> Iterator[None]:
        """Notify `listener` of the boundaries that the current thread crosses."""
        self._listener, self._listener_thread_id = listener, threading.get_ident()
        try:
            yield
        finally:
            self._listener = None

    def _wrap_function(self, function: Callable[..., Any], boundary: Boundary) -> Callable[..., Any]:
        @wraps(function)
        def call_with_hook(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return function(*arguments, **keywords)
            listener = self._listener
            if listener is None or threading.get_ident() != self._listener_thread_id:
                return function(*arguments, **keywords)
            result = None
            is_draft_pass = boundary == "module" and is_draft_module(arguments[0])
            listener.enter_boundary("draft" if is_draft_pass else boundary, arguments)
            try:
                result = function(*arguments, **keywords)
            finally:
                listener.exit_boundary(result)
            return result

        return call_with_hook


def _find_transformers_targets() -> Iterator[_HookTarget]:
    yield _HookTarget(PreTrainedModel, "__call__", "module")
    if has_compiled():  # patching the cache would invalidate the compiled graphs
        return
    for cache_class in (Cache, EncoderDecoderCache):
        for method_name in _CACHE_METHOD_NAMES:
            if method_name in vars(cache_class):
                yield _HookTarget(cache_class, method_name, "cache")


def _find_state_targets() -> Iterator[_HookTarget]:
    for state_class in _find_state_classes():
        for method_name, boundary in _BOUNDARY_BY_STATE_METHOD.items():
            is_excluded = f"{state_class.__name__}.{method_name}" == _UNHOOKED_STATE_METHOD
            if method_name in vars(state_class) and not is_excluded:
                yield _HookTarget(state_class, method_name, boundary)


def _find_state_classes() -> set[type]:
    """Return the imported classes of this package's models that implement `DecodeState`."""
    modules = [module for name, module in sys.modules.items() if name.startswith(_STATE_PACKAGE_PREFIXES)]
    classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    return {
        candidate
        for candidate in classes
        if DecodeState.forward_tokens.__name__ in vars(candidate) and Protocol not in candidate.__bases__
    }


def _find_token_selection_targets() -> Iterator[_HookTarget]:
    for function in _TOKEN_SELECTION_FUNCTIONS:
        class_name, _, attribute_name = function.__qualname__.rpartition(".")
        try:
            owner = resolve_name(f"{function.__module__}:{class_name}")
        except ImportError, AttributeError:
            continue  # a guard's base may have another layout
        if attribute_name in vars(owner):
            yield _HookTarget(owner, attribute_name, "pick")

"""The adapter that runs a user's function or class as a decoder. Arguments are passed by parameter name."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from nextword_bench.config.parameters import DRAFT_MODEL_ARGUMENT, RECORD_METRIC_ARGUMENT
from nextword_bench.config.strategy import Strategy
from nextword_bench.decoders.huggingface import make_processor_list
from nextword_bench.errors import UnsupportedError, UsageError, make_unknown_name_error
from nextword_bench.generation.request import GenerationRequest, StepCallback
from nextword_bench.models.custom.model import CustomModel
from nextword_bench.models.huggingface.causal import HuggingFaceModel, HuggingFaceTokenizer
from nextword_bench.system.source_import import get_callable, import_source

_INIT_PARAMETERS = ("model", "tokenizer")
_GENERATE_PARAMETERS = ("attention_mask", "max_new_tokens", "eos_token_id")
_CALL_PARAMETERS = (
    *_INIT_PARAMETERS,
    "input_ids",
    *_GENERATE_PARAMETERS,
    "tick",
    "logits_processor",
    *Strategy.model_fields,
)


class CustomDecoder:
    """A decoder that calls the function, or an instance of the class, at `FILE.py:NAME` or `module:NAME`."""

    def __init__(
        self, name: str, model: HuggingFaceModel | CustomModel, optional_arguments: Mapping[str, object]
    ) -> None:
        """Create the decoder. `__init__` and the call receive the `optional_arguments` that they name."""
        self._name = name
        tokenizer = model.tokenizer
        fixed_arguments = {
            RECORD_METRIC_ARGUMENT: _ignore_metric,
            **optional_arguments,
            "model": model.module,
            "tokenizer": tokenizer.backend if isinstance(tokenizer, HuggingFaceTokenizer) else tokenizer,
        }
        target: Any = import_custom_decoder(name, optional_arguments)
        if inspect.isclass(target):
            target = target(**_Signature.from_callable(target).filter_arguments(fixed_arguments))
        self._function = target
        self._signature = _Signature.from_callable(target)
        # Only what the calls need is retained, so a module that the decoder has converted can be freed.
        self._fixed_arguments = self._signature.filter_arguments(fixed_arguments)
        for keyword in Strategy.model_fields:  # a param of that name is for `__init__` alone
            self._fixed_arguments.pop(keyword, None)

    def __call__(self, request: GenerationRequest, on_step: StepCallback) -> Tensor:
        output = self._function(**self._build_arguments(request, on_step))
        if isinstance(output, Mapping):  # the output of `generate` with `return_dict_in_generate`
            output = output["sequences"]
        try:
            return torch.as_tensor(output)
        except TypeError, ValueError, RuntimeError:
            raise TypeError(
                f"it returned {type(output).__name__}; return one tensor of prompts and their new tokens"
            ) from None

    def _build_arguments(self, request: GenerationRequest, on_step: StepCallback) -> dict[str, Any]:
        """Return the keyword arguments for `request`. Raise `UnsupportedError` if they do not match."""
        signature, end_tokens = self._signature, request.end_tokens
        strategy_keywords = request.strategy.to_keywords()

        # Any other keyword in a sampling strategy implies `do_sample`, so the decoder may omit it.
        necessary_names = strategy_keywords.keys() - {"do_sample"} or set(strategy_keywords)
        if end_tokens:
            necessary_names.add("eos_token_id")
        unaccepted_names = necessary_names - signature.names
        if unaccepted_names and not signature.has_var_keyword:
            raise UnsupportedError(f"{self._name} does not take {', '.join(sorted(unaccepted_names))}")

        arguments = {
            **self._fixed_arguments,
            "input_ids": request.inputs[0],
            "attention_mask": request.inputs[1],
            "max_new_tokens": request.new_tokens,
            "eos_token_id": end_tokens[0] if len(end_tokens) == 1 else list(end_tokens) or None,
            "tick": on_step,
            "logits_processor": make_processor_list(request),
            "do_sample": False,
            **strategy_keywords,
        }
        missing_names = signature.required_names - arguments.keys()
        if missing_names:
            raise UnsupportedError(
                f"{self._name} needs {', '.join(sorted(missing_names))}, which the strategy lacks"
            )

        passed_names = set(signature.names)
        if signature.has_var_keyword:  # **kwargs receives only what can be forwarded to `generate`
            passed_names.update(_GENERATE_PARAMETERS, strategy_keywords)
            if request.logits_processor is not None:
                passed_names.add("logits_processor")
        return {name: value for name, value in arguments.items() if name in passed_names}


class DecoderDescription(NamedTuple):
    """The result of inspecting a custom decoder."""

    modules: list[str]  # the module that its name refers to and, if it differs, the one that defines it
    argument_names: list[str]  # the optional arguments that it takes


def import_custom_decoder(name: str, supplied_names: Collection[str] = ()) -> Callable[..., Any]:
    """Import `FILE.py:NAME` or `module:NAME`, and check that every required parameter can be supplied.

    `supplied_names` are those of the optional arguments, such as the keywords of `--param`.
    """
    return _get_checked_target(name, import_source(name, "decoder"), supplied_names)


def describe_custom_decoder(name: str, supplied_names: Collection[str] = ()) -> DecoderDescription:
    """Import and describe the decoder `name`, with the same checks as `import_custom_decoder`."""
    module = import_source(name, "decoder")
    target = _get_checked_target(name, module, supplied_names)
    argument_names = {
        argument_name
        for _, signature, standard_names in _list_signatures(name, target)
        for argument_name in signature.names.difference(standard_names)
    }
    return DecoderDescription(
        list(dict.fromkeys([module.__name__, target.__module__])), sorted(argument_names)
    )


def _ignore_metric(name: str, value: object, weight: object = 1.0) -> None:
    """Stand in for `record_metric` outside a benchmark."""


@dataclass(frozen=True)
class _Signature:
    """The parameter names of a callable, without `self`, `*args` and `**kwargs`."""

    names: set[str]
    required_names: set[str]
    has_var_keyword: bool

    @classmethod
    def from_callable(cls, function: Callable[..., Any]) -> Self:
        if isinstance(function, torch.nn.Module):
            function = function.forward
        parameters = inspect.signature(function).parameters.values()
        variadic_kinds = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        named_parameters = [
            parameter
            for parameter in parameters
            if parameter.kind not in variadic_kinds and parameter.name != "self"
        ]
        return cls(
            {parameter.name for parameter in named_parameters},
            {parameter.name for parameter in named_parameters if parameter.default is parameter.empty},
            any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
        )

    def filter_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return the `arguments` that match a parameter name."""
        return {name: value for name, value in arguments.items() if name in self.names}


def _get_checked_target(name: str, module: ModuleType, supplied_names: Collection[str]) -> Callable[..., Any]:
    """Return the function or class that `name` refers to in `module`, after checking its parameters."""
    target = get_callable(name, module)
    for label, signature, standard_names in _list_signatures(name, target):
        _check_parameters(label, signature, [*standard_names, RECORD_METRIC_ARGUMENT, *supplied_names])
    return target


def _list_signatures(name: str, target: Callable[..., Any]) -> list[tuple[str, _Signature, tuple[str, ...]]]:
    """Return the label, the signature and the standard arguments of each function of the decoder."""
    if not inspect.isclass(target):
        return [(name, _Signature.from_callable(target), _CALL_PARAMETERS)]
    if "__call__" not in dir(target):
        raise UsageError(f"class {name} has no __call__; add one that decodes")
    method = target.forward if issubclass(target, torch.nn.Module) else target.__call__
    return [
        (f"{name}.__init__", _Signature.from_callable(target), _INIT_PARAMETERS),
        (f"{name}.__call__", _Signature.from_callable(method), _CALL_PARAMETERS),
    ]


def _check_parameters(label: str, signature: _Signature, supplied_names: list[str]) -> None:
    """Raise `UsageError` if `signature` requires a parameter outside `supplied_names`."""
    missing_names = signature.required_names.difference(supplied_names)
    if DRAFT_MODEL_ARGUMENT in missing_names:
        raise UsageError(f"{label} needs {DRAFT_MODEL_ARGUMENT}; add --draft-model")
    if missing_names:
        name = min(missing_names)
        advice = f", or give --param {name}=VALUE"
        raise make_unknown_name_error(f"argument of {label}:", name, supplied_names, advice)

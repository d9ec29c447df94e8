"""Calls to a custom module. Short probe inputs determine its conventions, and reject an invalid module."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from nextword_bench.errors import UsageError
from nextword_bench.models.custom.state_layout import StateLayout

_CONTEXT_LENGTH_NAMES = (
    *("max_positions", "block_size", "context_length", "context_size"),
    *("max_seq_len", "max_position_embeddings", "n_positions", "n_ctx"),
)
_CONFIG_NAMES = ("config", "cfg", "params", "args")
_PROBE_LENGTH = 6
_PROBE_TOKEN_COUNT = 11  # low ids, which a module with too small a vocabulary can still embed
# A probe's error is relative to the effect of replacing one token. This is above the rounding error of 16-bit
# weights and of dynamic quantization. Finding a smaller error is left to verification.
_MAX_PROBE_ERROR = 0.1
_MAX_FLOAT32_STATE_ERROR = 0.003  # a state that exceeds it by rounding alone only makes scoring slower


class ModuleAdapter:
    """A module that maps `input_ids` to logits, with a uniform way to call it. It never receives padding.

    Attributes:
        max_positions: The module's context length, or None if it has no known limit.
        vocabulary_size: The length of a returned row of logits. It omits those beyond the tokenizer's ids.
        state_layout: None unless `forward` takes and returns a state.
        has_exact_state: On the probe, continuing from a state gave the logits of a full pass.
    """

    @torch.inference_mode()
    def __init__(self, name: str, module: nn.Module, device: str, token_count: int) -> None:
        """Probe `module`, whose tokenizer has `token_count` ids. Raise UsageError if it is invalid."""
        self.module, self._name, self._device = module, name, device
        self._parameter_names = _get_parameter_names(name, module)
        self.max_positions = _get_declared_context_length(module)
        self._probe_token_count = min(_PROBE_TOKEN_COUNT, token_count)
        self._is_probing = True
        tokens = self._make_probe_tokens(2, min(_PROBE_LENGTH, self.max_positions or _PROBE_LENGTH))

        logits, state = self._probe_output(tokens)
        self.vocabulary_size = min(token_count, logits.shape[2])
        # Without `targets`, nanoGPT returns the logits of the last position only.
        self._returns_all_positions = logits.shape[1] == tokens.shape[1]
        self._accepts_chunks = True  # whether a call that continues from a state may have several tokens
        token_effect = self._check_dependencies(tokens)

        self.state_layout: StateLayout | None = None
        self.has_exact_state = False
        if state is not None:
            self.state_layout = StateLayout.infer(
                lambda *shape: self._call_module(self._make_probe_tokens(*shape), None)[1], tokens.shape[1]
            )
            max_error = _MAX_FLOAT32_STATE_ERROR if logits.dtype == torch.float32 else _MAX_PROBE_ERROR
            self._probe_state(tokens, max_error * token_effect)
        self._is_probing = False

    def forward_tokens(self, tokens: Tensor, state: Any, logits_to_keep: int) -> tuple[Tensor, Any]:
        """Return the last logits of `tokens`, [rows, n], and the new state. A None `state` starts a text."""
        length = tokens.shape[1]
        if state is not None and length > 1 and not self._accepts_chunks:
            return self._forward_stepwise(tokens, state, logits_to_keep)
        needs_workaround = min(logits_to_keep, length) > 1 and not self._returns_all_positions
        keywords = {}
        if needs_workaround and "targets" in self._parameter_names:
            keywords["targets"] = tokens.contiguous()
        elif needs_workaround:
            return self._forward_stepwise(tokens, state, logits_to_keep)
        logits, state = self._call_module(tokens, state, **keywords)
        kept_logits = logits[:, -logits_to_keep:, : self.vocabulary_size]
        # A view would keep the logits of all positions alive.
        return (kept_logits.clone() if logits.shape[1] > logits_to_keep else kept_logits), state

    def _forward_stepwise(self, tokens: Tensor, state: Any, logits_to_keep: int) -> tuple[Tensor, Any]:
        length = tokens.shape[1]
        step_logits = []
        if state is None:
            for stop in range(max(1, length - logits_to_keep + 1), length + 1):
                logits, state = self.forward_tokens(tokens[:, :stop], None, 1)
                step_logits.append(logits)
        else:
            for column in tokens.split(1, dim=1):
                logits, state = self.forward_tokens(column, state, 1)
                step_logits.append(logits)
        return torch.cat(step_logits[-logits_to_keep:], dim=1), state

    def _call_module(self, tokens: Tensor, state: Any, **keywords: Any) -> tuple[Tensor, Any]:
        takes_state = "state" in self._parameter_names
        if takes_state:
            keywords["state"] = state
        try:
            output = self.module(tokens.contiguous(), **keywords)
        except (AssertionError, IndexError, RuntimeError) as error:
            if self._is_probing or self.max_positions or isinstance(error, torch.OutOfMemoryError):
                raise
            advice = "if its context length is limited, give the module an attribute max_positions"
            raise RuntimeError(
                f"{self._name} failed on input_ids {list(tokens.shape)} ({advice}): {error}"
            ).with_traceback(error.__traceback__) from None
        logits, state = _split_output(output)
        valid_shapes = (tokens.shape, (len(tokens), 1))
        if not (isinstance(logits, Tensor) and logits.dim() == 3 and logits.shape[:2] in valid_shapes):
            actual = f"shape {list(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
            raise UsageError(
                f"{self._name} returned {actual} for input_ids of shape {list(tokens.shape)}; "
                f"return logits of shape [{len(tokens)}, {tokens.shape[1]}, vocabulary]"
            )
        return logits, state if takes_state else None

    def _make_probe_tokens(self, row_count: int, length: int) -> Tensor:
        """Return tokens that differ between rows, and between inputs of different shapes."""
        tokens = torch.arange(row_count * length, device=self._device) + row_count + length
        return tokens.view(row_count, length) % self._probe_token_count

    def _probe_output(self, tokens: Tensor) -> tuple[Tensor, Any]:
        """Call the module. If it looks up the positions in an embedding, its size is the context length."""
        positions = list(range(tokens.shape[1]))

        def record_position_table(embedding: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and arguments[0].flatten()[: len(positions)].tolist() == positions:
                self.max_positions = self.max_positions or len(embedding.get_parameter("weight"))

        with ExitStack() as stack:
            for submodule in self.module.modules():
                if isinstance(submodule, nn.Embedding):
                    stack.enter_context(submodule.register_forward_pre_hook(record_position_table))
            return self._call_module(tokens, None)

    def _check_dependencies(self, tokens: Tensor) -> float:
        """Check that the logits depend only on their row's earlier tokens. Return one token's effect."""
        changed_tokens = tokens.clone()
        changed_tokens[0, -1] = (tokens[0, -1] + 1) % self._probe_token_count
        logits, repeated_logits, changed_logits = (
            self._call_module(inputs, None)[0].float()[..., : self.vocabulary_size]
            for inputs in (tokens, tokens, changed_tokens)
        )
        if logits.isnan().any():
            raise UsageError(f"{self._name} returned NaN logits; check its weights, or use --dtype float32")
        changes = _compute_distances(logits, changed_logits)
        token_effect = float(changes[0, -1])
        max_error = _MAX_PROBE_ERROR * token_effect
        if _compute_distances(logits, repeated_logits).max() > max_error:
            raise UsageError(
                f"{self._name} returned different logits for the same input_ids; "
                "pass training=self.training to F.dropout, and keep no state in the module"
            )
        if changes[1].max() > max_error:
            raise UsageError(
                f"the logits of {self._name} depend on other rows of the batch; "
                "input_ids are [rows, n], so set batch_first=True"
            )
        if (changes[0, :-1] > max_error).any():
            raise UsageError(f"the logits of {self._name} depend on later tokens; apply a causal mask")
        return token_effect

    def _probe_state(self, tokens: Tensor, max_error: float) -> None:
        """Compare with a full pass. Many KV caches mask correctly only if a later call has one token."""
        length = tokens.shape[1]
        expected_logits = self.forward_tokens(tokens, None, length)[0][:, 1:]
        for accepts_chunks in (True, False):
            self._accepts_chunks = accepts_chunks
            try:
                state = self.forward_tokens(tokens[:, :1], None, 1)[1]
                logits = self.forward_tokens(tokens[:, 1:], state, length - 1)[0]
            except AssertionError, IndexError, RuntimeError, ValueError:
                continue  # if single tokens fail too, the first call of `cached` raises the error
            if _compute_distances(logits, expected_logits).max() <= max_error:
                self.has_exact_state = True
                return


def _compute_distances(first_logits: Tensor, second_logits: Tensor) -> Tensor:
    """Return the Euclidean distance at each row and position. Logits that are -inf in both are equal."""
    distances: Tensor = (first_logits.float() - second_logits.float()).nan_to_num(nan=0).norm(dim=-1)
    return distances


def _split_output(output: Any) -> tuple[Any, Any]:
    """Return the logits in a module's `output`, and what is its state if `forward` takes one."""
    if isinstance(output, Mapping):
        return output.get("logits", output), output.get("state")
    if isinstance(output, tuple | list) and output and not hasattr(output, "logits"):
        return output[0], output[-1] if len(output) > 1 else None
    state = output[-1] if isinstance(output, tuple) and len(output) > 1 else None
    return getattr(output, "logits", output), getattr(output, "state", state)


def _get_parameter_names(name: str, module: nn.Module) -> set[str]:
    """Return the parameters of `forward` after `input_ids`. Only `state` may be required."""
    original_module = getattr(module, "_orig_mod", module)  # `torch.compile` hides the signature
    parameters = list(inspect.signature(original_module.forward).parameters.values())[1:]
    for parameter in parameters:
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and parameter.name != "state":
            raise UsageError(
                f"the forward method of {name} requires {parameter.name!r}; give it a default, "
                "or name it state if it is the recurrent state, which is None at the start of a text"
            )
    return {parameter.name for parameter in parameters}


def _get_declared_context_length(module: nn.Module) -> int | None:
    return next((value for value in _iter_context_settings(module) if type(value) is int and value > 0), None)


def _iter_context_settings(module: nn.Module) -> Iterator[Any]:
    for owner in (module, *(getattr(module, name, None) for name in _CONFIG_NAMES)):
        for name in _CONTEXT_LENGTH_NAMES:
            yield owner.get(name) if isinstance(owner, Mapping) else getattr(owner, name, None)

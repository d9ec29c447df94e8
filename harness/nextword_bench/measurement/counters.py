"""Counters that are free of timing noise: forward passes, input tokens and compiled graphs."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch._dynamo.utils import counters as compiler_counters
from torch._dynamo.utils import get_compilation_metrics


@dataclass
class ForwardCounts:
    """The forward passes of one call. Each field is reported as the metric of the same name."""

    forward_calls: int = 0
    tokens_fed: int = 0  # includes padding, which costs as much as any other token

    def record_forward(self, tokens: Tensor) -> None:
        self.forward_calls += 1
        self.tokens_fed += tokens.numel()

    def reset(self) -> None:
        self.forward_calls = self.tokens_fed = 0


@contextmanager
def count_embedding_calls(embeddings: Iterable[nn.Module], counts: ForwardCounts) -> Iterator[None]:
    """Record each call of `embeddings` in `counts`. Even a hand-written forward pass calls these modules."""

    def record_call(module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        tokens, *_ = *arguments, *keywords.values()
        counts.record_forward(tokens)

    with ExitStack() as stack:
        for embedding in embeddings:
            hook = embedding.register_forward_pre_hook(record_call, with_kwargs=True)
            stack.callback(hook.remove)
        yield


def has_compiled() -> bool:
    """Return whether torch.compile has run in this process. Compiled code skips module hooks."""
    return bool(compiler_counters["frames"]) or count_compiled_graphs() > 0


def count_compiled_graphs() -> int:
    return compiler_counters["stats"]["unique_graphs"]


def list_last_compiled_functions(graph_count: int) -> list[str]:
    """Return the function name of each of the last `graph_count` graphs, or "?" if torch has no record."""
    names = [record.co_name or "?" for record in get_compilation_metrics() if record.graph_op_count]
    padded_names = ["?"] * graph_count + names
    return padded_names[len(names) :]


def has_reached_recompile_limit() -> bool:
    """Return whether torch.compile has stopped compiling a function, which runs eagerly on new shapes."""
    return any("recompile limit" in reason.lower() for reason in compiler_counters["unimplemented"])

"""The measurements of a draft model, which are kept apart from those of the target model."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from nextword_bench.entry import MeasuredModel
from nextword_bench.measurement.counters import ForwardCounts, count_embedding_calls
from nextword_bench.measurement.measurements import MeasurementSet, get_case_values
from nextword_bench.measurement.memory import evict_mapped_weights
from nextword_bench.measurement.model_size import get_input_embeddings

_DRAFT_MODULES = weakref.WeakSet[nn.Module]()  # the modules of every draft model in this process


def is_draft_module(module: nn.Module) -> bool:
    """Return whether `module` is a tracked draft model, or a part of one."""
    return module in _DRAFT_MODULES


class DraftModelTracker:
    """Observes a draft model through weak references, so that a decoder that converts it can free it."""

    def __init__(self, model: MeasuredModel) -> None:
        evict_mapped_weights(model.module.parameters())
        _DRAFT_MODULES.update(model.module.modules())
        self._embeddings = weakref.WeakSet(get_input_embeddings(model.module))
        self._size_bytes = model.size_bytes
        self._counts = ForwardCounts()

    @contextmanager
    def count_calls(self, embeddings: Iterable[nn.Module], target_counts: ForwardCounts) -> Iterator[None]:
        """Count the draft model's passes, and record those of the other `embeddings` in `target_counts`."""
        self._counts.reset()
        with (
            count_embedding_calls(self._embeddings, self._counts),
            count_embedding_calls(set(embeddings).difference(self._embeddings), target_counts),
        ):
            yield

    def add_forward_count(self, measurements: MeasurementSet, new_tokens: int) -> None:
        """Add `draft_forward_calls` from the last counted call, which generated up to `new_tokens` tokens."""
        if self._counts.forward_calls or new_tokens == 1:
            measurements.add("draft_forward_calls", self._counts.forward_calls)
            return
        # The passes of a copy of the draft model would have been counted as the target's.
        metrics = ("forward_calls", "tokens_fed", "draft_forward_calls")
        measurements.remove(*metrics)
        measurements.missing |= dict.fromkeys(
            metrics, "the decoder did not call the draft model that it was given"
        )

    def add_size(self, measurements: MeasurementSet) -> None:
        """Add the draft model's bytes to `model_size_mb`."""
        target_size_mb = get_case_values(measurements.values)["model_size_mb"]
        measurements.remove("model_size_mb")
        measurements.add("model_size_mb", target_size_mb + self._size_bytes / 1e6)

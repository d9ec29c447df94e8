"""The logits processor that forces a passage through a decoder, and the file that stores the logits."""

import tempfile
import time
import weakref

import numpy as np
import torch
from torch import Tensor

from nextword_bench.generation.request import StepCallback, ignore_step
from nextword_bench.measurement.decoder_io import GenerateOutput
from nextword_bench.system.cache import CACHE_ADVICE, get_cache_directory
from nextword_bench.system.filesystem import translate_write_errors
from nextword_bench.tasks.quality_workload import Passage
from nextword_bench.verification.scores import NEGLIGIBLE_SCORE


class LogitsFile:
    """Rows of float32 logits by passage and position, in a file that has no name and ends with the process.

    It is in the cache directory, since the temporary directory may be backed by memory.
    """

    def __init__(self, passage_length: int, vocabulary_size: int) -> None:
        self.vocabulary_size = vocabulary_size
        self._passage_length = passage_length
        self._directory = get_cache_directory()
        with translate_write_errors(self._directory, CACHE_ADVICE):
            self._directory.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write_row(self, passage: Passage, position: int, logits: Tensor) -> None:
        row = logits.detach().to("cpu", torch.float32).contiguous().numpy()
        with translate_write_errors(self._directory, CACHE_ADVICE):
            self._seek_row(passage, position)
            self._file.write(row.data)
            self._file.flush()

    def read_rows(self, passage: Passage, positions: range) -> np.ndarray:
        """Return the logits at the consecutive `positions`, [positions, vocabulary]."""
        rows = np.empty((len(positions), self.vocabulary_size), np.float32)
        self._seek_row(passage, positions.start)
        read_bytes = self._file.readinto(rows.data)
        assert read_bytes == rows.nbytes, "the rows were never written"
        return rows

    def _seek_row(self, passage: Passage, position: int) -> None:
        row_index = passage.index * self._passage_length + position
        self._file.seek(row_index * self.vocabulary_size * torch.float32.itemsize)


class TokenForcer:
    """A logits processor that stores the scores after each prefix of `passage`, and forces the next token.

    The last call for a prefix counts, since earlier ones may be a draft model's. The scores of any other
    sequence, such as a rejected draft or a rehearsal's, are returned unchanged.
    """

    def __init__(self, passage: Passage, logits_file: LogitsFile) -> None:
        self.on_step: StepCallback = ignore_step  # is called when a position's scores first arrive
        self.output: GenerateOutput | None = None  # of the decoder, if the caller has parsed it
        self.row_count = 0  # over all calls
        self.overheads_ms: dict[int, float] = {}  # the time spent in this processor, by position
        self._passage, self._logits_file = passage, logits_file
        self._sequence = torch.tensor([*passage.prompts[0], *passage.forced_tokens])

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        start_s = time.perf_counter()
        self.row_count += len(scores)
        length = input_ids.shape[1]
        position = length - len(self._passage.prompts[0])
        if not 0 <= position < len(self._passage.forced_tokens):
            return scores
        is_prefix = (input_ids.cpu() == self._sequence[:length]).all(dim=1)
        if not is_prefix.any():
            return scores
        vocabulary_size = self._logits_file.vocabulary_size
        if scores.ndim != 2 or scores.shape[1] < vocabulary_size:  # more columns are padding
            raise ValueError(
                f"logits_processor got scores of shape {list(scores.shape)}; "
                f"pass [{len(input_ids)}, {vocabulary_size}]"
            )
        if position not in self.overheads_ms:
            self.on_step()
        rows = is_prefix.nonzero()[:, 0].tolist()
        self._logits_file.write_row(self._passage, position, scores[rows[-1], :vocabulary_size])
        forced_scores = scores.clone()
        forced_scores[rows] = NEGLIGIBLE_SCORE
        forced_scores[rows, self._passage.forced_tokens[position]] = 0
        self.overheads_ms[position] = 1e3 * (time.perf_counter() - start_s)
        return forced_scores

    def describe_error(self) -> str:
        """Return why the stored logits are not those of the whole passage, or an empty string."""
        forced_tokens, location = self._passage.forced_tokens, f"of passage {self._passage.index}"
        if self.output is not None:
            if self.output.error:
                return self.output.error
            for position, (token, forced) in enumerate(zip(self.output.rows[0], forced_tokens, strict=True)):
                if token != forced:
                    return (
                        f"it did not return the forced token at position {position} {location}; pass the "
                        "whole sequence to logits_processor at each step, and select from the result"
                    )
        for position in range(len(forced_tokens)):
            if position not in self.overheads_ms:
                return (
                    f"logits_processor got no scores for position {position} {location}; "
                    "call it at each step with the whole sequence so far"
                )
        return ""

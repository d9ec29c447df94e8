"""Prompts and strategies for probes, chosen to expose faults that the timed inputs do not."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, count, cycle, islice

import torch

from nextword_bench.config.case import Case
from nextword_bench.config.strategy import Strategy
from nextword_bench.data.default_corpus import read_split
from nextword_bench.errors import UnsupportedError
from nextword_bench.measurement.decoder_io import GenerateInput, Prompts
from nextword_bench.models.protocol import Model
from nextword_bench.verification.probes import Probe, SyntheticScoreConfig

SHORT_OUTPUT_LENGTH, LONG_OUTPUT_LENGTH = 16, 32
# A position error is largest after a short prompt, and cache eviction needs a long one.
_PROMPT_LENGTHS = (11, 3, 20, 5, 2)
_LONG_PROMPT_LENGTH = 56
_SHORT_PROMPT_LENGTH = 2
_MAX_CACHED_TOKENS = 4096  # over all rows of a probe, unless the case itself has more
_SEED_OFFSET = 1_000_003  # from the seeds of the timed samples
_MAX_PROMPT_ATTEMPTS = 20
_PASSAGE_COUNT, _COUNTED_WORDS = 100, 500


class ProbeFactory:
    """Builds probes. All have the case's batch size, which may be the only one that the decoder supports."""

    def __init__(self, case: Case, model: Model, pool: Prompts, dtype: str) -> None:
        self._case, self._model, self._pool, self._dtype = case, model, pool, dtype
        self._strategy = Strategy.parse(case.strategy)
        self._longest_prompt, self._shortest_prompt = max(pool, key=len), min(pool, key=len)
        self._random, self._seeds = random.Random(case.seed), count(case.seed % 2**31 + _SEED_OFFSET)
        self._lengths = cycle(_PROMPT_LENGTHS)
        self.needs_long_prompt = False  # in the next probe from `build_text_probe`
        self._used_prefixes: set[tuple[int, ...]] = set()
        self._words = " ".join(read_split("test")[:_PASSAGE_COUNT]).split()
        row_count = case.batch * self._strategy.rows_per_prompt
        self._max_length = max(len(self._longest_prompt) + case.new_tokens, _MAX_CACHED_TOKENS // row_count)
        self._max_length = min(self._max_length, model.info.max_positions or self._max_length)
        self._has_encoder = case.task_spec.uses_encoder_decoder
        self._supports_padding = self._has_encoder or _supports_padding(model)

    def build_boundary_probes(self) -> list[Probe]:
        """Return probes of the longest and the shortest prompt: one padded batch, or one call for each."""
        new_tokens = max(self._case.new_tokens, SHORT_OUTPUT_LENGTH)
        shortest = [self._shortest_prompt] if len(self._shortest_prompt) < len(self._longest_prompt) else []
        short_prompts = [self._sample_prompt(_SHORT_PROMPT_LENGTH), *shortest]
        if self._case.batch > 1 and self._supports_padding:
            prompts = [self._longest_prompt, *short_prompts, *self._sample_prompts(new_tokens)]
            return [self._build_probe("an untimed ragged batch", prompts, new_tokens)]
        return [
            self._build_probe("an untimed short prompt", short_prompts[-1:], SHORT_OUTPUT_LENGTH),
            self._build_probe("the longest prompt, untimed", [self._longest_prompt], new_tokens),
        ]

    def build_text_probe(self, new_tokens: int = LONG_OUTPUT_LENGTH) -> Probe:
        """Return a probe of new prompts, whose lengths vary between rows and between calls."""
        prompts = self._sample_prompts(new_tokens, [_LONG_PROMPT_LENGTH] * self.needs_long_prompt)
        if self.needs_long_prompt and not self._has_encoder:
            # It ends on a copy of an early passage, so the next tokens depend on distant ones.
            copy_length = len(prompts[0]) // 7
            prompts[0][len(prompts[0]) - copy_length :] = prompts[0][copy_length : 2 * copy_length]
        self.needs_long_prompt = False
        if self._case.batch == 1 or not self._supports_padding:
            return self._build_probe("an untimed prompt", prompts, new_tokens)
        # As in a chat prompt, where the end token is the pad token: only the mask identifies padding.
        longest = max(prompts, key=len)
        if len(longest) > 2 and not self._case.is_local_model:
            longest[len(longest) * 3 // 4] = self._model.tokenizer.pad_token
        return self._build_probe("an untimed ragged batch", prompts, new_tokens)

    def build_fixed_shape_probe(self) -> Probe:
        """Return new prompts in the timed calls' shape, for a decoder that raises on other shapes."""
        prompts = [self._sample_prompt(len(self._longest_prompt)) for _ in range(self._case.batch)]
        return self._build_probe("an untimed prompt", prompts, self._case.new_tokens)

    def build_repeated_prompt_probe(self, new_tokens: int) -> Probe:
        prompt = self._sample_prompt(min(len(self._longest_prompt), 8))
        return self._build_probe("an untimed batch of equal prompts", [prompt], new_tokens)

    def build_end_token_probe(self, probe: Probe, rows: Sequence[list[int]]) -> Probe:
        """Repeat `probe` with an early token of its output `rows` as the end token, so that a row ends.

        Under `min_new_tokens` it is the last token that must be suppressed.
        """
        prefixes = [row[: self._strategy.min_new_tokens or 3] for row in rows]
        prefix = min(prefixes, key=lambda prefix: prefix[-1] in prefix[:-1])  # so that it ends no earlier
        end_tokens = (prefix[-1], *self._model.tokenizer.end_tokens[1:])
        item = replace(probe.item, end_tokens=end_tokens)
        return replace(probe, name=f"{probe.name} with another eos_token_id", item=item)

    def build_score_config(self, strategy: Strategy, is_flat: bool = False) -> SyntheticScoreConfig:
        """Choose the synthetic scores that force a probe's tokens.

        A few tokens share the probability, so penalties apply often and a filter's last token is probable.
        With `is_flat`, 200 tokens are almost equally probable, which exposes an unrequested top-k filter.
        """
        tokenizer = self._model.tokenizer
        size = 200 if is_flat or strategy.no_repeat_ngram_size == 1 else max(12, 3 * strategy.num_beams)
        # `generate` counts padding in n-grams, and a decoder that removes padding cannot.
        special_tokens = [] if strategy.no_repeat_ngram_size else [tokenizer.pad_token]
        special_tokens += tokenizer.end_tokens if self._case.stop_at_eos else ()
        return SyntheticScoreConfig(
            tuple(dict.fromkeys([*special_tokens, *self._find_common_tokens(size)]))[:size],
            standard_deviation=(0.5 if is_flat else 1.2) * strategy.temperature,
            offset=0 if strategy.num_beams > 1 else 1,  # a repetition penalty depends on the sign
        )

    def build_acceptance_config(self) -> SyntheticScoreConfig:
        offset = 0 if self._strategy.do_sample else -0.125
        return SyntheticScoreConfig(self._find_common_tokens(12), offset=offset, tests_acceptance=True)

    def _find_common_tokens(self, token_count: int) -> tuple[int, ...]:
        """Return tokens that often occur in the probes' prompts, and that are no end tokens."""
        tokenizer = self._model.tokenizer
        counts = Counter(tokenizer.encode(" ".join(self._words[:_COUNTED_WORDS])))
        counts.update(range(min(token_count, self._model.info.vocabulary_size)))  # the text may have too few
        excluded = {tokenizer.pad_token, *tokenizer.end_tokens}
        return tuple(token for token, _ in counts.most_common() if token not in excluded)[:token_count]

    def _build_probe(self, name: str, prompts: Prompts, new_tokens: int) -> Probe:
        prompts = list(islice(cycle(prompts), self._case.batch))
        prompt_length = 1 if self._has_encoder else max(map(len, prompts))
        new_tokens = min(new_tokens, self._max_length - prompt_length)
        return Probe(
            name, GenerateInput(prompts, next(self._seeds)), new_tokens, self._case.strategy, self._dtype
        )

    def _sample_prompts(self, new_tokens: int, first_lengths: Sequence[int] = ()) -> Prompts:
        max_length = max(self._max_length - new_tokens, self._max_length // 4, 1)
        max_length = min(max_length, max(len(self._longest_prompt), self._max_length - self._case.new_tokens))
        lengths = list(islice(chain(first_lengths, self._lengths), self._case.batch))
        if not self._supports_padding:
            lengths = lengths[:1] * len(lengths)
        return [self._sample_prompt(min(length, max_length)) for length in lengths]

    def _sample_prompt(self, length: int) -> list[int]:
        length = min(length, self._max_length - 1)
        if self._has_encoder:  # keep the instruction prefix and the source's end token
            source = self._random.choice(self._pool)
            return [*source[:-1][: length + 6], source[-1]]
        for _ in range(_MAX_PROMPT_ATTEMPTS):  # a sequence should identify its row to the logits processor
            start = self._random.randrange(len(self._words))
            words = islice(cycle(self._words), start, start + length)
            prompt = self._model.tokenizer.encode(" ".join(words))[:length]
            if tuple(prompt[:2]) not in self._used_prefixes:
                break
        self._used_prefixes.add(tuple(prompt[:2]))
        return prompt


def get_filter_strategy(strategy: Strategy) -> str | None:
    """Narrow the filters that `strategy` names, so that one token more or less changes many draws."""
    keywords = strategy.to_keywords()
    values = {"top_k": 2, "top_p": 0.6 if "top_k" in keywords else 0.4, "min_p": 0.3}
    return _override_keywords(strategy, values | {"temperature": 1.0}) if values.keys() & keywords else None


def get_temperature_strategy(strategy: Strategy, temperature: float) -> str | None:
    """Change the temperature, if `strategy` names one."""
    return (
        _override_keywords(strategy, {"temperature": temperature})
        if "temperature" in strategy.to_keywords()
        else None
    )


def _override_keywords(strategy: Strategy, values: dict[str, float]) -> str:
    """Return `strategy` with `values` for the keywords that it names. The decoder may accept no others."""
    return ",".join(f"{name}={values.get(name, value)}" for name, value in strategy.to_keywords().items())


def _supports_padding(model: Model) -> bool:
    try:
        model.create_state(torch.tensor([[0, 1]], device=model.device), extra_capacity=0)
    except UnsupportedError:
        return False
    return True

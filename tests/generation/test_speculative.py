"""Tests of speculative decoding against the token loop, on stub models with controlled drafts."""

import random

import pytest
import torch

from nextword_bench.config.strategy import Strategy
from nextword_bench.generation.request import GenerationRequest, ignore_step
from nextword_bench.generation.speculative import SpeculationStats, decode_speculatively
from nextword_bench.generation.token_loop import run_token_loop

END = 5
TOKENS_PER_PASS = 12
VOCABULARY_SIZE = 40
ALL_TOKENS = range(VOCABULARY_SIZE)


class StubCountingModel:
    """A model that generates 1, 2, 3 and so on, but drafts 0 after each token in `misdrafted_tokens`."""

    def __init__(self, misdrafted_tokens):
        self.misdrafted_tokens = misdrafted_tokens

    def create_state(self, mask, extra_capacity):
        self.history, self.capacity = [], mask.shape[1] + extra_capacity
        return self

    def forward_tokens(self, tokens, logits_to_keep=1):
        assert tokens[0, 0] == len(self.history), "the state was not rolled back to the accepted tokens"
        self.history += tokens[0].tolist()
        assert len(self.history) <= self.capacity
        return torch.eye(VOCABULARY_SIZE)[tokens[:, -logits_to_keep:] + 1]

    def draft_tokens(self, tokens):
        self.history += [None] * tokens.shape[1]
        assert len(self.history) <= self.capacity
        next_tokens = (tokens + 1).masked_fill(torch.isin(tokens, torch.tensor(self.misdrafted_tokens)), 0)
        return torch.eye(VOCABULARY_SIZE)[next_tokens]

    def rollback_tokens(self, token_count):
        del self.history[len(self.history) - token_count :]


class StubScriptedModel:
    """A model that continues `script`, drafts without error, and counts its passes."""

    def __init__(self, script):
        self.script, self.length, self.exact_pass_count, self.draft_pass_count = script, 0, 0, 0

    def create_state(self, mask, extra_capacity):
        self.capacity = mask.shape[1] + extra_capacity
        return self

    def forward_tokens(self, tokens, logits_to_keep=1):
        self.exact_pass_count += 1
        return self.predict_tokens(tokens)[:, -logits_to_keep:]

    def draft_tokens(self, tokens):
        self.draft_pass_count += 1
        return self.predict_tokens(tokens)

    def predict_tokens(self, tokens):
        start, self.length = self.length, self.length + tokens.shape[1]
        assert self.length <= self.capacity
        return torch.eye(VOCABULARY_SIZE)[None, self.script[start + 1 : self.length + 1]]

    def rollback_tokens(self, token_count):
        self.length -= token_count


class StubUniformModel:
    """A model with two equally likely tokens, whose drafts are biased towards token 0."""

    def create_state(self, mask, extra_capacity):
        return self

    def forward_tokens(self, tokens, logits_to_keep=1):
        return torch.tensor([0.5, 0.5]).log().expand(1, logits_to_keep, 2)

    def draft_tokens(self, tokens):
        return torch.tensor([0.6, 0.4]).log().expand(1, tokens.shape[1], 2)

    def rollback_tokens(self, token_count):
        pass


def make_request(new_tokens, strategy="greedy", end_tokens=()):
    tokens, mask = torch.tensor([[0]]), torch.tensor([[1]])
    return GenerationRequest(tokens, mask, new_tokens, Strategy.parse(strategy), end_tokens, pad_token=0)


def count_drafts(misdrafted_tokens, new_tokens):
    stats = SpeculationStats()
    decode_speculatively(
        StubCountingModel(misdrafted_tokens), make_request(new_tokens), ignore_step, stats, TOKENS_PER_PASS
    )
    return stats


@pytest.mark.parametrize("misdrafted_tokens", [(), ALL_TOKENS, (3,)], ids=["none", "all", "one"])
@pytest.mark.parametrize("new_tokens", [1, 2, 3, 30])
@pytest.mark.parametrize("end_tokens", [(), (END,)])
def test_output_does_not_depend_on_drafts(misdrafted_tokens, new_tokens, end_tokens):
    step_token_counts = []
    output = decode_speculatively(
        StubCountingModel(misdrafted_tokens),
        make_request(new_tokens, end_tokens=end_tokens),
        lambda token_count=1: step_token_counts.append(token_count),
        SpeculationStats(),
        TOKENS_PER_PASS,
    )
    expected_length = min(new_tokens, END) if end_tokens else new_tokens
    assert output.tolist() == [list(range(expected_length + 1))]
    assert sum(step_token_counts) == expected_length


def test_stats_count_proposed_and_accepted_tokens():
    assert count_drafts((), 7) == SpeculationStats(proposed_count=5, accepted_count=5)
    assert count_drafts((3,), 7) == SpeculationStats(proposed_count=5 + 2, accepted_count=2 + 2)
    assert count_drafts(ALL_TOKENS, 7).accepted_count == 0


def decode_script(script):
    model = StubScriptedModel(script)
    output = decode_speculatively(model, make_request(len(script) - 1), ignore_step, SpeculationStats(), 6)
    assert output.tolist() == [script]
    return model


@pytest.mark.parametrize("seed", range(30))
def test_output_does_not_depend_on_guesses_from_the_context(seed):
    generator = random.Random(seed)
    phrases = [generator.choices(range(5), k=generator.randint(1, 10)) for _ in range(3)]
    decode_script([0, *(token for phrase in generator.choices(phrases, k=6) for token in phrase)])


def test_repeated_text_needs_fewer_draft_passes():
    assert decode_script(list(range(38))).draft_pass_count == 30
    repeating_model = decode_script([0, *[1, 2, 3] * 12, 1])
    assert (repeating_model.exact_pass_count, repeating_model.draft_pass_count) == (7, 5)


def test_draft_length_shrinks_after_rejections():
    assert count_drafts(ALL_TOKENS, 38).proposed_count < 2 * 38


@pytest.mark.slow
def test_biased_drafts_do_not_change_samples():
    model, stats = StubUniformModel(), SpeculationStats()
    torch.manual_seed(0)
    samples = decode_speculatively(
        model, make_request(20_000, "do_sample=True"), ignore_step, stats, TOKENS_PER_PASS
    )
    torch.manual_seed(0)
    expected = run_token_loop(model, make_request(500, "do_sample=True"), ignore_step)
    assert torch.equal(samples[:, :501], expected)
    assert samples.float().mean() == pytest.approx(0.5, abs=0.015)
    assert 0 < stats.accepted_count < stats.proposed_count

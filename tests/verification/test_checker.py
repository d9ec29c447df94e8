"""Tests of the token checks and of the result that `VerificationLog` builds from them, on stub models."""

import pytest
import torch

from nextword_bench.config.suite_expansion import expand_suite
from nextword_bench.config.suite_reader import read_suite
from nextword_bench.measurement.decoder_io import GenerateInput
from nextword_bench.verification.calibration import Reference
from nextword_bench.verification.checker import Checker
from nextword_bench.verification.excerpts import decode_branches
from nextword_bench.verification.results import VerificationLog
from nextword_bench.verification.schema import Branch
from nextword_bench.verification.trial import Trial
from stubs import StubMarkovModel, make_stub_request

BEST_TOKENS, ONE_WRONG_TOKEN = [0, 0, 0, 0], [0, 1, 0, 0]


def verify_output(margin, tokens, reference, rounding_error=0, **flags):
    """Verify one timed output of a model whose best token is 0, and whose token 1 is `margin` below it.

    The 16-bit model's logit for token 1 is `rounding_error` too high.
    """
    [case] = expand_suite(read_suite(None, {"model": "stub"} | flags), ["cpu"], 1)
    model = precise_model = StubMarkovModel([[0, -margin, -50]] * 3)
    if "strategy" in flags and margin >= 1:  # otherwise beams with token 1 at different positions would tie
        precise_model.logits[1, 2] = -0.3
    if case.dtype != "float32":
        model = StubMarkovModel([[0, rounding_error - margin, -50]] * 3)
    model.tokenizer.decode = lambda tokens, prefix=(): "".join(f"[{token}]" for token in tokens)
    request = make_stub_request(model, [[0]], len(tokens), num_beams=2 if "strategy" in flags else 1)
    trial = Trial(GenerateInput([[0]], 0), request, [tokens], "sample 0", 0, reference and [reference])
    checker = Checker(Reference(model, precise_model, model is precise_model), follows_seed=True)
    log = VerificationLog(case, model.tokenizer, lambda trial, dtype: [[0] * len(tokens)])
    log.add_outcome("timed", case.dtype, checker.check_outputs([trial]))
    return log.build_result()


def get_agreement(result):
    """Return the agreement level of `result`, and the fraction of its tokens that agree."""
    values = {measurement.metric: measurement.value for measurement in result.measurements.values}
    return result.agreement_level, values["tokens_agreed"] / values["tokens_checked"]


@pytest.mark.parametrize("reference", [BEST_TOKENS, None])
def test_identical_output_has_no_note(reference):
    result = verify_output(1.0, BEST_TOKENS, reference)
    assert (get_agreement(result), result.note) == (("same", 1), "")


@pytest.mark.parametrize("reference", [BEST_TOKENS, None])
@pytest.mark.parametrize(
    ("margin", "agreement", "note_prefix"),
    [(1e-6, ("near-tie", 1), "1 near-tie"), (1.0, (None, 0.75), "first differs")],
)
def test_different_token_is_classified_by_its_margin(reference, margin, agreement, note_prefix):
    result = verify_output(margin, ONE_WRONG_TOKEN, reference)
    assert get_agreement(result) == agreement
    assert result.note.startswith(note_prefix)
    assert result.note.endswith(f"new token 1 of sample 0, row 0 ('[1]', margin {margin:g})")


@pytest.mark.parametrize("flags", [{}, {"strategy": "num_beams=2"}])
def test_mismatch_records_both_texts_from_the_divergence(flags):
    result = verify_output(1.0, [0, 1, 0, 1], BEST_TOKENS, **flags)
    divergence = result.divergence
    assert (divergence.position, divergence.prompt, divergence.common_prefix) == (1, "[0]", "[0]")
    assert divergence.has_reference_continuation
    assert (divergence.actual, divergence.expected) == (Branch("[1]", "[0][1]"), Branch("[0]", "[0][0]"))
    assert f"margin {divergence.margin:.2g})" in result.note


def test_missing_reference_output_is_generated_for_a_mismatch_only():
    divergence = verify_output(1.0, ONE_WRONG_TOKEN, None).divergence
    assert (divergence.expected, divergence.has_reference_continuation) == (Branch("[0]", "[0][0]"), True)
    assert verify_output(1e-6, ONE_WRONG_TOKEN, None).divergence is None


def test_note_quotes_no_token_of_a_private_prompt():
    note = verify_output(1.0, ONE_WRONG_TOKEN, None, prompts="private.txt").note
    assert note == "first differs at new token 1 of sample 0, row 0 (margin 1)"


def test_divergence_inside_a_character_gives_every_branch_the_complete_character():
    model = StubMarkovModel(torch.eye(2))
    model.tokenizer.decode = lambda tokens, prefix=(): bytes(tokens).decode(errors="replace")
    actual, expected = "café noir".encode(), "cafè latte".encode()
    _, common_prefix, branches = decode_branches(
        model.tokenizer, make_stub_request(model, [[0]], 4), 0, actual[:4], actual[4:], expected[4:]
    )
    assert (common_prefix, branches) == ("caf", [Branch("é", " noir"), Branch("è", " latte")])


@pytest.mark.parametrize(("rounding_error", "agreement_level"), [(0.01, None), (0.3, "near-tie")])
def test_16_bit_tolerance_follows_the_reference_error(rounding_error, agreement_level):
    result = verify_output(0.5, ONE_WRONG_TOKEN, None, rounding_error, dtype="bfloat16")
    assert result.agreement_level == agreement_level


def test_16_bit_near_ties_fail_if_the_reference_has_far_fewer():
    result = verify_output(0.5, [0, 1] * 8, None, 0.3, dtype="bfloat16")
    assert result.agreement_level is None
    assert "on average 0.25 logits" in result.note


def test_lossy_decoder_is_inexact_down_to_min_agreement():
    assert get_agreement(verify_output(1.0, ONE_WRONG_TOKEN, None, min_agreement=0.7)) == ("inexact", 0.75)
    assert get_agreement(verify_output(1.0, [0, 1, 1, 0], None, min_agreement=0.7)) == (None, 0.5)


@pytest.mark.parametrize(("margin", "agreement"), [(1e-6, ("near-tie", 1)), (1.0, (None, 0.25))])
def test_beams_are_compared_as_complete_sequences(margin, agreement):
    result = verify_output(margin, ONE_WRONG_TOKEN, BEST_TOKENS, strategy="num_beams=2")
    assert get_agreement(result) == agreement


def test_min_agreement_is_suggested_only_if_few_tokens_differ():
    assert "--min-agreement" in verify_output(1.0, ONE_WRONG_TOKEN, None, decoder="custom.py:decode").note
    assert "--min-agreement" not in verify_output(1.0, [1, 1, 1, 0], None, decoder="custom.py:decode").note

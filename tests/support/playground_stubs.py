"""Stub models for the playground's tests. Model processes import this module, so it imports no torch."""

import math
import os
import time

from nextword_bench.errors import UsageError
from nextword_bench.playground.model_service import ModelService
from nextword_bench.suggestion.protocol import Suggestion

MARKUP = "<img src=x onerror=alert(1)>"
SUGGESTIONS_BY_TEXT = {
    "tie": {"tied": 0.4, "tier": 0.2, "ties": 0.2, "tiers": 0.2},
    "rare": {"rarely": 0.9999, "rarer": 0.000099},
    "zzz": {},
    "3.": {"5": 0.3, "The": 0.001},
    "3. ": {"The": 0.2, "5": 0.01},
}


class StubModelService(ModelService):
    """Its first word encodes the text's length. It logs to `directory`, and waits while `block` is there."""

    def __init__(self, directory=None):
        self._suggest = self._complete = self._suggest_fixed_words
        self._description = "Stub model"
        self._directory = directory
        self._wait_until_unblocked()

    def _suggest_fixed_words(self, text, k):
        if self._directory:
            with (self._directory / "requests.log").open("a") as log:
                print(text, file=log)
        self._wait_until_unblocked()
        if text == "raise":
            raise RuntimeError("out of order")
        if text == "die" and self._directory:
            os._exit(1)
        if text in SUGGESTIONS_BY_TEXT:
            return list(map(Suggestion._make, SUGGESTIONS_BY_TEXT[text].items()))
        words = [f"after{len(text)}", "second", "third", MARKUP]
        return list(map(Suggestion, words, [0.2, 0.15, 0.1, 0.05], strict=True))

    def score_text(self, text):
        word_count = len(text.split())
        return {
            "score": {"logprob": word_count * math.log(0.002), "token_count": word_count, "unknown_count": 0}
        }

    def _wait_until_unblocked(self):
        while self._directory and (self._directory / "block").exists():
            time.sleep(0.01)


def fail_to_load():
    raise UsageError("no such model; check its name")

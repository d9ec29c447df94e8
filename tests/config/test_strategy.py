"""Validation of strategy strings."""

import pytest

from nextword_bench import UsageError
from nextword_bench.config.strategy import Strategy


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("topk=5", "did you mean 'top_k'"),
        ("beam", "use greedy, or keywords"),
        ("temperature=0", "greater than 0"),
        ("top_p=nan", "finite"),
        ("top_k=5,top_k=6", "twice"),
        ("greedy,top_k=5", "not greedy"),
        ("length_penalty=2", "beam search"),
        ("num_return_sequences=2", "needs as many beams"),
        ("top_k=5,do_sample=false", "implies sampling"),
    ],
)
def test_invalid_strategy_is_rejected(text, message):
    with pytest.raises(UsageError, match=message):
        Strategy.parse(text)

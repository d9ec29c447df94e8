"""Tests of the one-line description of an exception."""

import json

import pytest

from nextword_bench.errors import describe_error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("two\n  lines"), "ValueError: two lines"),
        (TimeoutError(), "TimeoutError"),
        (MemoryError(), "out of memory: MemoryError"),
        (RuntimeError("CUDA out of memory"), "out of memory: RuntimeError: CUDA out of memory"),
    ],
)
def test_description_has_type_and_message_in_one_line(error, expected):
    assert describe_error(error, redact=str) == expected


def test_message_is_redacted_before_truncation():
    error = OSError("x" * 297 + "secret and more")
    description = describe_error(error, redact=lambda text: text.replace("secret", "******"))
    assert description == "OSError: " + "x" * 297 + "***"


def test_location_is_last_frame_outside_libraries():
    with pytest.raises(json.JSONDecodeError) as raised:
        json.loads("{")
    assert describe_error(raised.value, redact=str).endswith(f"(at test_errors.py:{raised.tb.tb_lineno})")

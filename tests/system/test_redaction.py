"""Tests of the redaction of free text before it is stored."""

import pytest

from nextword_bench.system.redaction import redact_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("in /home/me/x.py, '/home/me' and file:///home/me/y", "in ~/x.py, '~' and file://~/y"),
        ("/home/meg/x and /mnt/home/me/x", "/home/meg/x and /mnt/home/me/x"),
        ("on box-7.example.org or box-7, not box-70", "on [host] or [host], not box-70"),
        (f"hf_{'aB' * 17} is not hf_hub_download", "[secret] is not hf_hub_download"),
        (
            "https://me:pw@hub/x?token=abc&y Bearer abcdefgh1",
            "https://[secret]@hub/x?token=[secret]&y Bearer [secret]",
        ),
        ("key 0123456789, parallelism disabled", "key [secret], parallelism disabled"),
    ],
)
def test_redaction_removes_only_private_values(monkeypatch, text, expected):
    for name, value in {"HOME": "/home/me", "API_KEY": "0123456789", "TOKENIZERS_MODE": "disabled"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("platform.node", lambda: "box-7.example.org")
    assert redact_text(text) == expected

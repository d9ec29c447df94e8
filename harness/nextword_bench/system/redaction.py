"""Removal of secrets, the home directory and the host name from text that is stored in results."""

import hashlib
import os
import platform
import re

from nextword_bench.system.paths import abbreviate_home

_SECRET_NAME_PATTERN = re.compile(r"(?:^|_)(?:TOKEN|SECRET|PASSWORD|PASSWD|KEY|APIKEY)(?:_|$)", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8  # a shorter value is a flag or a count
_SECRET_PATTERN = re.compile(
    r"\b(?:hf|gh[pousr]|github_pat)_(?=\w*[A-Z])\w{30,}"  # Hugging Face and GitHub tokens
    r"|(?<=://)[^/\s@]+(?=@)"  # the user name and password in a URL
    r"|(?<=Bearer )[\w.~+/=-]{8,}"
    r"|(?<=[?&]token=)[^&\s]+"
)
_OMITTED_TEXT_PATTERN = re.compile(r"\[omitted:([0-9a-f]{8})\]")


def compute_text_digest(text: str) -> str:
    """Return a short digest of `text`. The placeholder of a text has the same digest as that text."""
    match = _OMITTED_TEXT_PATTERN.fullmatch(text)
    return match[1] if match else hashlib.sha256(text.encode(errors="replace")).hexdigest()[:8]


def format_text_placeholder(text: str) -> str:
    """Return the placeholder that is stored instead of a user's `text`."""
    return f"[omitted:{compute_text_digest(text)}]"


def is_text_placeholder(text: str) -> bool:
    return _OMITTED_TEXT_PATTERN.fullmatch(text) is not None


def redact_text(text: str) -> str:
    """Return free text, such as an error message or a prompt, with placeholders for its private parts."""
    if not text:
        return text
    for secret in _list_environment_secrets():
        text = text.replace(secret, "[secret]")
    text = abbreviate_home(_SECRET_PATTERN.sub("[secret]", text))
    for host_name in filter(None, (platform.node(), platform.node().partition(".")[0])):
        text = re.sub(rf"(?<![\w\[-]){re.escape(host_name)}(?![\w-])", "[host]", text)
    return text


def _list_environment_secrets() -> list[str]:
    """Return the values of the environment variables whose names indicate a secret, longest first."""
    secrets = set()
    for name in filter(_SECRET_NAME_PATTERN.search, os.environ):
        value = os.environ[name].strip()
        # A message may contain the value verbatim, escaped by `repr`, or with its line breaks collapsed.
        secrets |= {value, repr(value)[1:-1], " ".join(value.split())}
    return sorted((secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH), key=len, reverse=True)

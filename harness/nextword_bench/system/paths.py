"""Expansion and abbreviation of the home directory in paths."""

import os
import re
from pathlib import Path

PathLike = str | os.PathLike[str]


def expand_user(path: PathLike) -> Path:
    """Replace a leading `~`, which Windows shells do not expand, with the home directory.

    Unlike `Path.expanduser`, this does not raise for a name such as `~draft.txt`.
    """
    return Path(os.path.expanduser(path))  # noqa: PTH111


def abbreviate_home(text: str) -> str:
    """Replace the home directory in `text` with `~`. For a path, `expand_user` is the inverse."""
    for home in dict.fromkeys(str(path).rstrip("/") for path in (Path.home(), Path.home().resolve())):
        if home:
            text = re.sub(rf"(?:(?<![\w./~-])|(?<=://)){re.escape(home)}(?![\w-]|\.\w)", "~", text)
    return text

"""Helpers for end-to-end tests."""

import subprocess
import sys
import time

import psutil

from project_paths import CUSTOM_DECODERS_DIRECTORY

COMMAND = [sys.executable, "-m", "nextword_bench"]
SMALL_SETTINGS = {"device": "cpu", "threads": 1, "prompt_tokens": 8, "new_tokens": 6}


def get_custom_decoder(name):
    return f"{CUSTOM_DECODERS_DIRECTORY / 'basic.py'}:{name}"


def format_flags(**settings):
    """Return the command-line arguments for `settings`, whose values are scalars or lists."""
    return [
        str(part)
        for key, value in settings.items()
        for part in (f"--{key.replace('_', '-')}", *(value if isinstance(value, list) else [value]))
    ]


def run_command(*arguments, cwd, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options
    )


def select_case(table, decoder, **settings):
    """Return one case's rows, indexed by metric. For FILE.py:NAME, `decoder` is NAME."""
    rows = table[table.decoder.str.rpartition(":")[2] == decoder]
    for key, value in settings.items():
        rows = rows[rows[key] == value]
    assert rows.case.nunique() == 1
    return rows.set_index("metric")


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

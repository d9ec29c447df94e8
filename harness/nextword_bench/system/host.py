"""The host's platform, hardware and library versions. Nothing here identifies a machine or a person."""

import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path
lazy from importlib.metadata import PackageNotFoundError, version

from nextword_bench.system.resources import count_usable_cores, get_total_memory_bytes

_LIBRARIES = ("nextword-bench", "torch", "transformers", "tokenizers", "numpy", "numba")


def is_linux() -> bool:
    """Return whether to use fork and /proc. NEXTWORD_PORTABLE=1 selects the macOS and Windows code."""
    return sys.platform == "linux" and os.environ.get("NEXTWORD_PORTABLE") != "1"


def describe_machine() -> dict[str, str | int]:
    """Return the hardware and the operating system, as `run.json` stores them."""
    cpu_name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            cpu_name = match[1]
    return {
        "cpu": cpu_name,
        "cores": count_usable_cores(),
        "memory_gb": round(get_total_memory_bytes() / 1e9),
        "system": f"{platform.system()} {platform.machine()}",
    }


def get_library_versions() -> dict[str, str]:
    """Return the versions of Python and of the installed libraries that affect a measurement."""
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):  # a guard's base environment need not have this package
            versions[name] = version(name)
    return versions

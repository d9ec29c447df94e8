"""Records which modules, files and other processes a worker uses, through an audit hook."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_PROCESS_EVENTS = frozenset(
    {
        *("subprocess.Popen", "_posixsubprocess.fork_exec", "_winapi.CreateProcess"),
        *("os.system", "os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.startfile"),
        *("socket.connect", "socket.sendto"),
    }
)
_LISTING_EVENTS = ("os.listdir", "os.scandir")
_IMPORT_SYSTEM_MODULES = ("importlib", "_frozen_importlib")  # these list every directory of `sys.path`


@dataclass
class AccessLog:
    """What one worker has used. Paths are absolute."""

    module_names: set[str] = field(default_factory=set)  # including those that could not be imported
    module_files: set[str] = field(default_factory=set)
    import_directories: set[str] = field(default_factory=set)
    opened_files: set[str] = field(default_factory=set)  # including those that do not exist
    listed_directories: set[str] = field(default_factory=set)
    uses_other_process: bool = False  # a child process or a server


_log = AccessLog()


def create_with_access_log[T](factory: Callable[[], T]) -> T:
    """Start logging in this worker, and return the result of `factory`.

    An audit hook cannot be removed, so nothing may be timed in this worker.
    """
    _log_imported_modules()  # a checkout's modules can later replace these in `sys.modules`
    sys.addaudithook(_log_event)
    return factory()


def get_access_log() -> AccessLog:
    """Return everything that this worker has used since `create_with_access_log`, and its earlier imports."""
    _log_imported_modules()
    process_times = os.times()
    if process_times.children_user or process_times.children_system:  # native code may have started one
        _log.uses_other_process = True
    return _log


def _log_imported_modules() -> None:
    for name, module in list(sys.modules.items()):
        _log.module_names.add(name)
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and Path(file).is_absolute():  # torch.ops has a placeholder
            _log.module_files.add(file)
    _log.import_directories.update(map(os.path.abspath, sys.path))


def _log_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        _add_path(_log.opened_files, arguments[0])
    elif event == "import":
        _log.module_names.add(arguments[0])
    elif event in _LISTING_EVENTS:
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_IMPORT_SYSTEM_MODULES):
            _add_path(_log.listed_directories, arguments[0] or os.curdir)
    elif event in _PROCESS_EVENTS:
        _log.uses_other_process = True


def _add_path(paths: set[str], path: object) -> None:
    if isinstance(path, str | bytes | os.PathLike):  # and not a file descriptor
        paths.add(str(Path(os.fsdecode(path)).absolute()))

"""On PYTHONPATH, this removes the APIs that Windows lacks, and denies the package access to /proc."""

import ctypes  # noqa: F401  # importing it opens the process's own symbols, on any system but Windows
import multiprocessing
import os
import socket
import sys

for module, names in (os, "fork killpg setsid confstr_names"), (socket, "send_fds recv_fds"):
    for name in names.split():
        vars(module).pop(name, None)
multiprocessing.set_start_method("spawn")


def reject_linux_features(event, arguments):
    if event == "open" and str(arguments[0]) == "/proc/self/cgroup":  # which is optional on Linux too
        raise FileNotFoundError(arguments[0])
    if event == "import":
        is_linux_only = arguments[0].rpartition(".")[2] in ("fork_backend", "fork_server")
    else:
        is_linux_only = event in ("open", "os.listdir") and str(arguments[0]).startswith("/proc/self/")
        is_linux_only |= event == "ctypes.dlopen" and arguments[0] is None
    if is_linux_only:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals["__name__"].partition(".")[0] in sys.stdlib_module_names:
            frame = frame.f_back
        if frame.f_globals["__name__"].startswith("nextword_bench"):
            raise RuntimeError(f"only Linux can {event} {arguments[0]}")


sys.addaudithook(reject_linux_features)

"""The object that the tests of workers call in a worker process."""

import os
import subprocess
import sys
import time
import warnings
from pathlib import Path
from types import LazyImportType

from nextword_bench.errors import UnsupportedError
from nextword_bench.workers.server import suspend_call

HEARTBEAT_SCRIPT = """
import sys, time
with open(sys.argv[1], "ab", buffering=0) as heartbeat_file:
    while heartbeat_file.write(b"."):
        time.sleep(0.002)
"""


class StubTarget:
    def get_pid(self):
        return os.getpid()

    def get_inherited_state(self):
        """Return the parent's pid, the working directory and the value of TEST_VARIABLE."""
        return os.getppid(), str(Path.cwd()), os.environ.get("TEST_VARIABLE")

    def start_child(self, heartbeat_path):
        """Start a process that appends to `heartbeat_path` for as long as it runs, and return its pid."""
        child = subprocess.Popen([sys.executable, "-c", HEARTBEAT_SCRIPT, heartbeat_path])
        while not Path(heartbeat_path).exists():
            time.sleep(0.01)
        return child.pid

    def list_lazy_imports(self, packages):
        """Return the unresolved lazy imports of each imported module of `packages`, by module name."""
        return {
            name: [repr(value) for value in vars(module).values() if type(value) is LazyImportType]
            for name, module in list(sys.modules.items())
            if name.startswith(tuple(packages))
        }

    def is_imported(self, module_name):
        return module_name in sys.modules

    def sleep(self, seconds):
        time.sleep(seconds)

    def issue_warning(self, text, should_exit=False):
        warnings.warn(text, FutureWarning, stacklevel=1)
        if should_exit:
            self.exit_process()

    def print_text(self, text):
        print(text)

    def echo_arguments(self, *arguments, **keywords):
        return arguments, keywords

    def suspend_once(self, *arguments):
        suspend_call()
        return "done"

    def block_forever(self):
        time.sleep(600)

    def return_unpicklable(self):
        return lambda: None

    def raise_unsupported(self):
        raise UnsupportedError("not supported")

    def exit_process(self):
        os._exit(7)

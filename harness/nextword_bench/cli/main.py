"""The entry point of the `nextword-bench` command. Subcommands import their dependencies lazily."""

import argparse
import atexit
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn
lazy from importlib.metadata import version

from nextword_bench.cli import (
    compare,
    generate,
    guard,
    history,
    playground,
    profile,
    report,
    run,
    suggest,
    train,
)
from nextword_bench.cli.streams import defer_output_errors
from nextword_bench.errors import UsageError
from nextword_bench.system.distributed import LostProcessError, defers_to_rank_zero, get_distributed_rank
from nextword_bench.system.filesystem import ADVICE_BY_ERRNO
from nextword_bench.system.import_hook import install_import_hook
lazy from nextword_bench.system.resources import limit_default_threads

_COMMANDS = {
    "run": (run, "benchmark decoders and models; write tables and a report"),
    "guard": (guard, "check the working tree against a commit for regressions"),
    "history": (history, "find the commits of a range at which a metric changed"),
    "compare": (compare, "check one saved run against another for regressions"),
    "report": (report, "rebuild a report; merge shards and machines; chart saved runs"),
    "profile": (profile, "profile the time and memory of a case"),
    "generate": (generate, "continue a prompt"),
    "suggest": (suggest, "print the most likely next words"),
    "playground": (playground, "serve a local page that suggests words as you type"),
    "train": (train, "train an n-gram model or an LSTM on a corpus"),
}
_WORKER_COMMANDS = (
    "run",
    "guard",
    "history",
    "profile",
)  # they own workers and temporary directories
_IN_PROCESS_COMMANDS = ("generate", "suggest", "train")  # they run models in this process
_DISTRIBUTED_COMMANDS = ("run", "train")  # in a distributed launch, the others run on rank 0 only


class _ArgumentParser(argparse.ArgumentParser):
    """An argument parser that raises UsageError instead of exiting."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


class _VersionAction(argparse.Action):
    """Like argparse's `version` action, but the package metadata is read only if the flag is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(parser.prog, version("nextword-bench"))
        parser.exit()


def run_program() -> NoReturn:
    """Run `main` and exit, with the garbage collector tuned to rarely scan the libraries' many objects."""
    gc.set_threshold(20_000, 20, 1_000)
    atexit.register(_discard_stderr)  # registered first, so that it runs last
    install_import_hook()
    exit_code = main()
    gc.freeze()  # otherwise the interpreter scans all objects again at shutdown
    sys.exit(exit_code)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv` and return its exit code. An expected error is printed as one line."""
    received_signals: list[int] = []
    try:
        with defer_output_errors():
            return _run_subcommand(argv, received_signals)
    except LostProcessError as error:
        message, exit_code = f"error: {error}", 1
    except UsageError as error:
        message, exit_code = f"error: {error}", 2
    except OSError as error:  # from a library's own files, or from the temporary directory
        if error.errno not in ADVICE_BY_ERRNO:
            raise
        message = f"error: {error.filename or 'a file'}: {error.strerror}; {ADVICE_BY_ERRNO[error.errno]}"
        exit_code = 2
    except KeyboardInterrupt as interrupt:
        signal_number = received_signals[0] if received_signals else signal.SIGINT
        message, exit_code = f"interrupted. {interrupt}".strip(), 128 + signal_number
    with defer_output_errors():
        print(" ".join(message.splitlines()), file=sys.stderr)
    return exit_code


def _build_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="nextword-bench",
        description="Benchmarks next-token decoders and reports their latency, memory and agreement.",
        epilog="Exit codes: 0 success; 1 a regression, a mismatch or a failed case; 2 bad usage or input.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(subparser)
    return parser


def _run_subcommand(argv: Sequence[str] | None, received_signals: list[int]) -> int:
    args = _build_parser().parse_args(argv)
    if args.command not in _DISTRIBUTED_COMMANDS and defers_to_rank_zero():
        return 0
    if args.command in _IN_PROCESS_COMMANDS:
        limit_default_threads()
    # The other ranks of a launch block in native code, where a Python signal handler would never run.
    owns_workers = args.command in _WORKER_COMMANDS and not get_distributed_rank().rank
    module, _ = _COMMANDS[args.command]
    with _interrupt_on_termination(received_signals) if owns_workers else nullcontext():
        return int(module.main(args))


@contextmanager
def _interrupt_on_termination(received_signals: list[int]) -> Iterator[None]:
    """Handle SIGTERM and SIGHUP as Ctrl-C, so that workers shut down and temporary files are removed."""

    def raise_interrupt(signal_number: int, frame: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # `timeout` signals the process, then its group
            raise KeyboardInterrupt

    signal_numbers = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        and signal.getsignal(number) == signal.SIG_DFL  # nohup ignores SIGHUP
        and threading.current_thread() is threading.main_thread()
    ]
    for number in signal_numbers:
        signal.signal(number, raise_interrupt)
    try:
        yield
    finally:
        for number in signal_numbers:
            signal.signal(number, signal.SIG_DFL)


def _discard_stderr() -> None:
    """Redirect stderr to the null device, because at shutdown Triton reports frozen objects as leaks."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

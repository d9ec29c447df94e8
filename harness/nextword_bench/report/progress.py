"""A progress bar with a time estimate. It is redrawn only between calls, so no thread disturbs a timing."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from nextword_bench.config.case import Case
from nextword_bench.system.percent import convert_to_percent


@contextmanager
def show_progress(
    total: int, count_saved: Callable[[], int] | None = None
) -> Iterator[Callable[[Case, float], None]]:
    """Show the progress of `total` cases, and yield a callback that takes a case and the completed work.

    The completed work is a fractional number of cases, which drives the bar and the time estimate. Cases are
    interleaved, so it is not a count of finished cases. Such a count is shown only with `count_saved`, which
    returns the number of cases on disk.
    """
    is_notebook = Console().is_jupyter  # a bar would need widgets there, so one line is rewritten instead
    console = Console(
        stderr=True, force_jupyter=False, markup=False, emoji=False, highlight=False, soft_wrap=True
    )
    has_bar = console.is_terminal and not is_notebook
    bar = Progress(
        BarColumn(bar_width=20),
        TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
    )
    bar_task = bar.add_task("", total=total)
    start_time = time.monotonic()
    logged_counts = (-1, 0)
    current_line = ""

    def rewrite_line(text: str) -> None:
        nonlocal current_line
        if text != current_line:
            print(f"\r{text:{len(current_line)}}", end="" if text else "\r", flush=True)
            current_line = text

    def update_progress(case: Case, completed: float) -> None:
        nonlocal logged_counts
        saved_count = count_saved() if count_saved else 0
        percent = convert_to_percent(completed / total, 0)
        text = f"{saved_count}/{total} cases" if count_saved else f"{percent:.0f}% done"
        if completed:
            remaining_s = (time.monotonic() - start_time) * (total / completed - 1)
            text += f", about {timedelta(seconds=round(remaining_s))} left"
        text += f": {_describe_workload(case)}"
        counts = (int(completed), saved_count)
        if is_notebook:
            rewrite_line(text)
        elif has_bar:
            bar.update(bar_task, completed=completed, description=text, refresh=True)
        elif logged_counts < counts and completed < total:  # a log gets about one line per case
            logged_counts = counts
            console.print(text)

    with bar if has_bar else nullcontext():
        yield update_progress
    rewrite_line("")


def _describe_workload(case: Case) -> str:
    """Describe what is being measured. A task that interleaves models is named instead of a model."""
    task = case.task_spec
    parts = [case.task if task.series_setting == "model" else case.model, case.device]
    if task.generates_tokens:
        parts += [case.strategy, f"batch {case.batch}"]
    return ", ".join(parts)

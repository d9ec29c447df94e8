"""Lookup of a task's code by its name in `TASKS`."""

from importlib import import_module

from nextword_bench.config.case import Case
from nextword_bench.measurement.case_runner import CaseRunner
from nextword_bench.tasks.protocol import TaskDriver
lazy from nextword_bench.measurement.checkout import CheckoutScope
lazy from nextword_bench.workers.proxy import wrap_calls
lazy from nextword_bench.workers.source_checkout import SourceCheckout


def create_driver(task_name: str) -> TaskDriver:
    """Instantiate the class `DRIVER` of the module `tasks/<task_name>.py`. This does not import torch."""
    driver_class: type[TaskDriver] = import_module(f"{__package__}.{task_name}").DRIVER
    return driver_class()


def create_runner(case: Case, checkout: SourceCheckout | None = None) -> CaseRunner:
    """Create the runner of the case's task, in a worker.

    With a `checkout`, every method call imports the measured code and reads data files from that checkout.
    """
    runner_class: type[CaseRunner] = create_driver(case.task).runner_class
    if checkout is None:
        return runner_class()
    scope = CheckoutScope(checkout, case.model)
    return wrap_calls(runner_class(scope), scope.enter)

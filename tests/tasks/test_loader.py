"""Tests that a task consists of one row and one module."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import nextword_bench
from nextword_bench.config.case import Case
from nextword_bench.config.tasks import TASKS
from nextword_bench.measurement.case_runner import CaseRunner
from nextword_bench.tasks.loader import create_driver
from nextword_bench.tasks.protocol import TaskDriver

PACKAGE_DIRECTORY = Path(nextword_bench.__file__).parent


@pytest.mark.parametrize("task_name", TASKS)
def test_row_has_driver_and_valid_settings(task_name):
    task, driver = TASKS[task_name], create_driver(task_name)
    assert isinstance(driver, TaskDriver)
    assert isinstance(driver.runner_class(), CaseRunner)
    settings = {*task.settings, *task.defaults, task.table_setting, task.compared_setting} - {None}
    assert settings <= set(Case.model_fields)


@pytest.mark.slow
def test_drivers_load_without_torch():
    script = (
        "import sys\n"
        "from nextword_bench.tasks.loader import create_driver\n"
        f"drivers = [create_driver(name) for name in {list(TASKS)}]\n"
        "print(sorted({'torch', 'transformers', 'numba'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def is_task_attribute(node):
    return isinstance(node, ast.Attribute) and node.attr == "task"


def is_task_name(node):
    if isinstance(node, ast.Constant):
        return node.value in TASKS
    if isinstance(node, ast.Tuple | ast.List | ast.Set):
        return any(map(is_task_name, node.elts))
    return False


def find_task_name_comparisons(source):
    """Yield the line of each comparison, pattern and lookup table that depends on a task's name."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Compare(left=left, comparators=comparators) if any(
                map(is_task_name, [left, *comparators])
            ):
                yield node.lineno
            case ast.MatchValue(value=value) if is_task_name(value):
                yield node.lineno
            case ast.Dict(keys=keys) if keys and all(map(is_task_name, keys)):
                yield node.lineno
            case ast.Call(func=ast.Attribute(value=value)) if is_task_attribute(value):  # as in startswith
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        "case.task == 'suggest'",
        "name not in ('generate', 'translate')",
        "match case.task:\n  case 'suggest': pass",
        "{'suggest': 1}.get(name)",
        "case.task.startswith('gen')",
    ],
)
def test_comparison_finder_detects_every_form(source):
    assert len(list(find_task_name_comparisons(source))) == 1


@pytest.mark.slow
def test_no_module_compares_a_task_name():
    table_path = PACKAGE_DIRECTORY / "config" / "tasks.py"
    locations = [
        f"{path.relative_to(PACKAGE_DIRECTORY)}:{line_number}"
        for path in PACKAGE_DIRECTORY.rglob("*.py")
        if path != table_path
        for line_number in find_task_name_comparisons(path.read_bytes())
    ]
    assert locations == []


def test_no_template_compares_a_task_name():
    templates = {path.name: path.read_text("utf-8") for path in PACKAGE_DIRECTORY.rglob("*.html")}
    assert templates
    comparisons = [
        f"{operator} {quote}{task_name}{quote}"
        for task_name in TASKS
        for operator in ("==", "!=")
        for quote in "'\""
    ]
    assert [name for name, text in templates.items() if any(part in text for part in comparisons)] == []

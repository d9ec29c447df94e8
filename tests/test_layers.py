"""Tests of the import graph. It is read from the source, so that lazy imports count too."""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter
from itertools import chain
from pathlib import Path

import pytest

import nextword_bench
from project_paths import TESTS_DIRECTORY

PACKAGE_DIRECTORY = Path(nextword_bench.__file__).parent
# From the lowest to the highest, as in docs/development.md. A module imports from its layer and lower ones.
LAYERS = [
    *("errors", "system", "config", "data", "models", "runtime", "generation", "decoders", "suggestion"),
    *("config.case", "entry", "workers", "measurement", "verification", "tasks", "results", "benchmark"),
    *("report", "profiling", "guard", "playground", "predictor", "api", "cli", "__init__", "__main__"),
]
# These validate the names of models and decoders, so they are above the rest of `config`.
CASE_MODULES = {"config.case", "config.shards"} | {
    f"config.suite{suffix}" for suffix in ("", "_expansion", "_reader", "_validation")
}


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY).with_suffix("").parts).removesuffix(".__init__")


SYNTAX_TREES = {
    get_module_name(path): ast.parse(path.read_bytes()) for path in PACKAGE_DIRECTORY.rglob("*.py")
}


def list_import_statements(node):
    return [child for child in ast.walk(node) if isinstance(child, ast.Import | ast.ImportFrom)]


def resolve_import(name):
    """Return the module of this package that defines `name`, or the name of a library in angle brackets."""
    library, _, path = name.partition(".")
    if library != "nextword_bench" or not path:  # the bare package is imported only for its name and location
        return f"<{library}>"
    if path in SYNTAX_TREES:
        return path
    return path.rpartition(".")[0] or "__init__"


def build_import_graph(includes_lazy):
    graph = {}
    for module, tree in SYNTAX_TREES.items():
        graph[module] = set()
        for statement in list_import_statements(tree):
            prefix = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            if includes_lazy or not statement.is_lazy:
                graph[module].update(resolve_import(prefix + alias.name) for alias in statement.names)
    return graph


IMPORTS = build_import_graph(includes_lazy=True)
EAGER_IMPORTS = build_import_graph(includes_lazy=False)


def get_layer(module):
    return "config.case" if module in CASE_MODULES else module.partition(".")[0]


def find_reachable_modules(graph, layer):
    reachable = set()
    pending = [module for module in graph if get_layer(module) == layer]
    assert pending
    while pending:
        discovered = graph.get(pending.pop(), set()) - reachable
        reachable |= discovered
        pending += discovered
    return reachable


def test_import_graph_has_no_cycle():
    TopologicalSorter(IMPORTS).prepare()  # raises CycleError, which names the cycle


def test_no_module_imports_higher_layer():
    assert set(LAYERS) == set(map(get_layer, SYNTAX_TREES))
    violations = [
        (module, imported)
        for module, imports in IMPORTS.items()
        for imported in imports & SYNTAX_TREES.keys()
        if LAYERS.index(get_layer(imported)) > LAYERS.index(get_layer(module))
    ]
    assert not violations


@pytest.mark.parametrize("layer", ["results", "report", "cli"])
def test_layer_starts_without_torch(layer):
    assert not {"<torch>", "<transformers>", "<numba>"} & find_reachable_modules(EAGER_IMPORTS, layer)


def test_results_and_report_never_import_torch():
    modules = [module for module in IMPORTS if get_layer(module) in ("results", "report")]
    assert not [module for module in modules if "<torch>" in IMPORTS[module]]


def test_imported_libraries_are_declared():
    project = tomllib.loads(TESTS_DIRECTORY.with_name("pyproject.toml").read_text(encoding="utf-8"))[
        "project"
    ]
    requirements = chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {re.split("[>=]", requirement)[0].replace("-", "_") for requirement in requirements}
    imported = {name.strip("<>") for name in chain(*IMPORTS.values()) if name.startswith("<")}
    # pynvml is the module of nvidia-ml-py, and torch installs its own version of Triton.
    assert imported - declared - sys.stdlib_module_names == {"nextword_bench", "pynvml", "triton"}


def test_imports_are_absolute_and_at_module_level():
    for module, tree in SYNTAX_TREES.items():
        assert not any(getattr(statement, "level", 0) for statement in list_import_statements(tree)), module
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                assert not list_import_statements(node), f"{module}.{node.name}: use a `lazy` import"

import gc
import os
import sys
from pathlib import Path

import pytest

from nextword_bench.system.import_hook import install_import_hook
from nextword_bench.workers.proxy import MethodProxy
lazy from nextword_bench.report.charts import catalog
lazy from nextword_bench.workers import fork_backend

SHARED_DATA_DIRECTORY = Path(__file__).parents[2] / "shared" / "data"

# Parallel test processes share the cores, so an idle OpenMP thread must not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
install_import_hook()
gc.set_threshold(20_000, 20, 1_000)  # as in the command


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection scans the libraries' objects


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    """Use a temporary cache, so that built-in n-grams are rebuilt. Downloaded models are reused."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.delenv(
            "GITHUB_STEP_SUMMARY", raising=False
        )  # synthetic verdicts must not reach the job summary
        yield


@pytest.fixture(scope="session", autouse=True)
def _share_fixed_costs():
    """Measure the memory bandwidth once, and keep the fork server while a test has another environment."""
    bandwidths_gb_s = {}

    def get_bandwidth_gb_s(proxy, case):
        key = case.device, case.threads
        if not bandwidths_gb_s.get(key):
            bandwidths_gb_s[key] = proxy.__getattr__("measure_bandwidth_gb_s")(case)
        return bandwidths_gb_s[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MethodProxy, "measure_bandwidth_gb_s", get_bandwidth_gb_s, raising=False)
        if sys.platform == "linux":
            patch.setattr(fork_backend, "_MAX_IDLE_SERVERS", 3)
        yield


@pytest.fixture(scope="module")
def skip_charts():
    """Draw no charts in this process for the rest of the module, since they take most of a report's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(catalog, "draw_charts", lambda group: [])
        yield


@pytest.hookimpl(tryfirst=True, specname="pytest_pyfunc_call")
def pytest_remove_test_name_before_call():
    """Remove the test's name from the environment: a changed environment requires a new fork server."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


@pytest.hookimpl(tryfirst=True, specname="pytest_fixture_setup")
def pytest_remove_test_name_before_fixture():
    pytest_remove_test_name_before_call()


@pytest.fixture(scope="session")
def shared_data_directory():
    if not SHARED_DATA_DIRECTORY.is_dir():
        pytest.skip("needs the reference data in ../shared/data")
    return SHARED_DATA_DIRECTORY


@pytest.fixture(scope="session")
def fetch_hub_model():
    """A function that downloads a model if needed and returns its name, or skips the test."""
    from nextword_bench import UsageError
    from nextword_bench.models.huggingface.hub import locate_checkpoint

    def fetch_model(name):
        try:
            locate_checkpoint(name)
        except UsageError:
            pytest.skip(f"needs {name}, which is neither cached nor downloadable")
        return name

    return fetch_model


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """A function that returns the directory of a small random Hugging Face model of an architecture."""
    from tiny_models import save_tiny_model

    root = tmp_path_factory.mktemp("tiny")

    def get_model_directory(architecture="gpt2"):
        if not (root / architecture).exists():
            save_tiny_model(architecture, root / architecture)
        return str(root / architecture)

    return get_model_directory

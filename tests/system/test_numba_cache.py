"""Tests of the disk cache of numba kernels."""

from pathlib import Path

import pytest
from filelock import FileLock, Timeout
from numba.core.caching import IndexDataCacheFile

pytestmark = pytest.mark.slow


@pytest.fixture
def load_add_kernel(tmp_path, monkeypatch):
    """Return a function that loads a kernel which adds its argument, as a new process would."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("numba.config.CACHE_DIR", "")

    def load_kernel(number):
        file = tmp_path / "adding.py"
        source = (
            "from nextword_bench.system.numba_cache import cached_njit\n"
            f"@cached_njit()\ndef add(x): return x + {number}\n"
        )
        if not file.exists() or file.read_text() != source:
            file.write_text(source)
        namespace = {"__name__": __name__}
        exec(compile(source, file, "exec"), namespace)
        return namespace["add"]

    return load_kernel


def test_failed_save_leaves_no_stale_code(load_add_kernel, monkeypatch):
    def raise_disk_full(self, name, data):
        raise OSError(28, "No space left on device")

    assert load_add_kernel(1)(0) == 1
    with monkeypatch.context() as patch:
        patch.setattr(IndexDataCacheFile, "_save_data", raise_disk_full)
        assert load_add_kernel(20)(0) == 20
    assert load_add_kernel(20)(0) == 20
    cached_kernel = load_add_kernel(20)
    assert (cached_kernel(0), sum(cached_kernel.stats.cache_hits.values())) == (20, 1)


def test_cache_is_locked_while_file_name_is_chosen(load_add_kernel, monkeypatch):
    get_data_name, file_numbers = IndexDataCacheFile._data_name, []

    def assert_locked_and_get_name(self, number):
        with pytest.raises(Timeout):
            FileLock(Path("__pycache__", "kernels.lock"), timeout=0).acquire()
        file_numbers.append(number)
        return get_data_name(self, number)

    monkeypatch.setattr(IndexDataCacheFile, "_data_name", assert_locked_and_get_name)
    assert (load_add_kernel(1)(0), file_numbers) == (1, [1])


def test_kernel_runs_without_writable_cache_directory(load_add_kernel, monkeypatch):
    def raise_read_only(*arguments, **keywords):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("tempfile.TemporaryFile", raise_read_only)
    assert load_add_kernel(1)(0) == 1
    assert not list(Path().rglob("*.nbc"))

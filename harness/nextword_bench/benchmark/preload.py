"""The module that a worker imports first. Importing it loads the libraries and the measuring code.

It also makes the measuring code's `lazy` imports eager, which are lazy only to keep torch out of the parent.
Otherwise one could resolve inside a timed call, or to the other checkout's module under a guard.
"""

import sys
import threading
from contextlib import suppress
from importlib import import_module

lazy from tqdm import tqdm  # type: ignore[import-untyped]
lazy from transformers.conversion_mapping import get_checkpoint_conversion_mapping

from nextword_bench.config.tasks import TASKS
from nextword_bench.system.import_hook import install_import_hook

_MEASURING_PACKAGES = tuple(
    f"nextword_bench.{name}." for name in ("config", "measurement", "verification", "tasks", "profiling")
)
# Slow or optional libraries, such as scipy, numba and sacrebleu, still load on first use.
_EAGER_LIBRARIES = {"nextword_bench", "numpy", "torch", "transformers"}
_PRELOADED_MODULES = (
    "nextword_bench.tasks.loader",
    *(f"nextword_bench.tasks.{task_name}" for task_name in TASKS),
    "nextword_bench.benchmark.reference",
    "nextword_bench.verification.reference_worker",
    "nextword_bench.verification.decoder_inspector",
    "nextword_bench.decoders.huggingface",
    "nextword_bench.decoders.cached",
    "nextword_bench.decoders.custom",
    "nextword_bench.decoders.fast",
    "nextword_bench.models.custom.loader",
    "transformers.models.gpt2.modeling_gpt2",
    "transformers.models.gpt2.tokenization_gpt2",
)


def _is_import_lazy(importer: str | None, imported: str, names: tuple[str, ...] | None) -> bool:
    """Return whether a `lazy` import of the module `imported` by the module `importer` stays lazy."""
    is_measuring_code = importer is not None and importer.startswith(_MEASURING_PACKAGES)
    return not (is_measuring_code and imported.partition(".")[0] in _EAGER_LIBRARIES)


def _import_modules() -> None:
    for module_name in _PRELOADED_MODULES:
        import_module(module_name)


def _initialize_libraries() -> None:
    """Do the libraries' one-time work before workers are forked, so that no worker repeats it."""
    # tqdm's default is a multiprocessing lock, which starts a resource tracker process in each worker.
    tqdm.set_lock(threading.RLock())
    with suppress(ImportError):  # a guard's base environment may have another version of transformers
        get_checkpoint_conversion_mapping("gpt2")  # compiles a thousand regular expressions, for any model


install_import_hook()
sys.set_lazy_imports_filter(_is_import_lazy)
_import_modules()
_initialize_libraries()

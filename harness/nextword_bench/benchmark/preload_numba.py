"""The additional imports of the workers whose model runs on numba's kernels. They take most of a second."""

from contextlib import suppress

lazy from numba.core.registry import cpu_target

with suppress(ImportError):  # the case's worker will raise it again
    cpu_target.target_context.refresh()

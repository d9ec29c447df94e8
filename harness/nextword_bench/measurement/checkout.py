"""Access to the measured code of one checkout, for `guard` and `profile`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import cast

from nextword_bench.config.case import Case
from nextword_bench.errors import DecoderNotFoundError, UsageError
from nextword_bench.models.names import BUILT_IN_MODELS, is_custom_model
from nextword_bench.workers.source_checkout import CheckoutFinder, SourceCheckout, redirect_reads
lazy from nextword_bench.entry import INTERFACE_VERSION, Entry


class CheckoutScope:
    """The redirection of a worker's imports and file reads to `checkout`.

    The files of the model `model_name` are not redirected, since a model comes entirely from one checkout.
    """

    def __init__(self, checkout: SourceCheckout, model_name: str) -> None:
        self._checkout = checkout
        self._finder = CheckoutFinder(checkout)
        self._model_name = model_name
        # Resolved here: inside `enter`, a lazy import would find the checkout's version.
        self._required_version = INTERFACE_VERSION

    @contextmanager
    def enter(self) -> Iterator[None]:
        with self._finder.redirect_imports(), redirect_reads(self._checkout, self._model_name):
            yield

    def import_entry(self) -> Entry:
        """Import the checkout's `entry` module and check its version. Call this inside `enter`."""
        module = import_module("nextword_bench.entry")
        version = vars(module).get("INTERFACE_VERSION", 0)  # 0 precedes the first versioned interface
        if version != self._required_version:
            raise UsageError(
                f"its nextword_bench.entry has interface version {version}, but the working tree needs "
                f"version {self._required_version}; compare against a commit that has that version"
            )
        return cast("Entry", module)

    def list_imported_files(self) -> list[str]:
        """Return the checkout's imported source files, relative to its root. Call this inside `enter`."""
        return self._checkout.list_module_files(sys.modules)

    def map_case(self, case: Case) -> Case:
        """Return `case` with the checkout's source files, and with the models that git tracks."""
        if self._checkout.directory == self._checkout.repository_root:
            return case
        return case.model_copy(
            update={
                "decoder": self._map_source(case.decoder),
                "model": self._map_model(case.model),
                "draft_model": case.draft_model and self._map_model(case.draft_model),
                "tokenizer": case.tokenizer and self._map_tokenizer(case.tokenizer),
            }
        )

    def _map_source(self, name: str) -> str:
        file_name, _, attribute = name.rpartition(":")
        path = self._checkout.map_path(file_name) if file_name.endswith(".py") else None
        if path is None:
            return name
        if not path.is_file():
            raise DecoderNotFoundError(f"it has no file {file_name} yet")
        return f"{path}:{attribute}"

    def _map_model(self, model_name: str) -> str:
        if is_custom_model(model_name):
            return self._map_source(model_name)
        path = self._checkout.map_path(model_name)
        if path is not None and model_name not in BUILT_IN_MODELS and _contains_weights(path):
            return str(path)
        return model_name

    def _map_tokenizer(self, name: str) -> str:
        path = self._checkout.map_path(name)
        is_tracked = path is not None and name not in BUILT_IN_MODELS and any(path.glob("*token*.json"))
        return str(path) if is_tracked else name


def _contains_weights(model_path: Path) -> bool:
    """Return False for a model directory whose small files are tracked and whose weights are ignored."""
    return model_path.is_file() or any(model_path.glob("*.safetensors"))

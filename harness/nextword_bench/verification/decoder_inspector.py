"""Validation of a custom decoder. Importing one runs custom code, so this runs in a worker of its own."""

import hashlib
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from nextword_bench.workers.source_checkout import SourceCheckout
lazy from nextword_bench.decoders.custom import describe_custom_decoder


class Inspection(NamedTuple):
    digest: str  # of the files that the decoder imports from its directory
    argument_names: list[str]  # the optional arguments that it takes


class DecoderInspector:
    def inspect_decoder(self, decoder_name: str, supplied_names: Collection[str] = ()) -> Inspection:
        """Import the decoder, and check that `supplied_names` and the standard arguments can call it."""
        previous_modules = set(sys.modules)
        decoder_modules, argument_names = describe_custom_decoder(decoder_name, supplied_names)
        imported_modules = (sys.modules.keys() - previous_modules) | (sys.modules.keys() & decoder_modules)
        directories = dict.fromkeys(filter(None, map(_find_top_directory, decoder_modules)))
        digest = hashlib.sha256()
        for directory in directories:
            for file_name in SourceCheckout(directory, directory).list_module_files(imported_modules):
                digest.update((directory / file_name).read_bytes())
        return Inspection(digest.hexdigest()[:12], argument_names)


def _find_top_directory(module_name: str) -> Path | None:
    """Return the directory of the module's top-level package, or else of the module itself."""
    for name in (module_name.partition(".")[0], module_name):
        if file_name := getattr(sys.modules.get(name), "__file__", None):
            return Path(file_name).resolve().parent
    return None

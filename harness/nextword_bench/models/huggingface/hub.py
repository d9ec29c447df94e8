"""Locating the files of a Hugging Face checkpoint in a local directory, in the cache, or on the Hub."""

import difflib
import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from nextword_bench.errors import UsageError
from nextword_bench.models.digests import get_cached_file_digest
from nextword_bench.models.names import BUILT_IN_MODELS
from nextword_bench.system.paths import expand_user

# Code and pickles are never downloaded. Neither are subdirectories, which contain copies in other formats.
_DOWNLOAD_PATTERNS = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "model*.safetensors"]
_TOKENIZER_PATTERNS = ["tokenizer.json", "vocab.json", "vocab.txt", "*.model"]
_BYTE_TOKENIZERS = ("ByT5Tokenizer", "CanineTokenizer", "PerceiverTokenizer")  # they have no vocabulary file
_MIN_NAME_SIMILARITY = 0.7  # "lsmt" scores 0.75 against "lstm"
_CHAT_TEMPLATE_FILE = "chat_template.jinja"
# With the weights, these files determine a model's output. Training logs and evaluation results do not.
_REVISION_PATTERNS = [
    *("config.json", "generation_config.json", "tokenizer*", "*vocab*", "merges.txt", "*.model", "*.spm"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template*"),
]


def locate_checkpoint(name: str) -> Path:
    """Return the directory of the checkpoint `name`, downloading it if it is neither local nor cached."""
    directory = expand_user(name)
    if not directory.is_dir():
        directory = _find_cached_snapshot(name) or _download_snapshot(name)
    missing_files = _describe_missing_files(directory)
    if missing_files:
        raise UsageError(f"model {name!r} has no {missing_files}")
    return directory


def list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files that transformers reads, ignoring variants and files from an earlier save."""
    unsharded_path = directory / "model.safetensors"
    if unsharded_path.is_file():
        return [unsharded_path]
    try:
        index = json.loads((directory / "model.safetensors.index.json").read_bytes())
        return sorted({directory / file_name for file_name in index["weight_map"].values()})
    except OSError, ValueError, LookupError:
        return [unsharded_path]  # the caller reports it as missing


def compute_revision(directory: Path) -> str:
    """Return the Hub commit of a snapshot, or else a digest of the weights, configuration and tokenizer."""
    if directory.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", directory.name):
        return directory.name
    paths = {path for pattern in _REVISION_PATTERNS for path in directory.glob(pattern) if path.is_file()}
    digest = hashlib.sha256()
    for path in [*sorted(paths), *list_weight_files(directory)]:
        digest.update(get_cached_file_digest(path).encode())
    return digest.hexdigest()[:40]


def _find_cached_snapshot(name: str) -> Path | None:
    try:
        config_path = try_to_load_from_cache(name, "config.json")
    except HFValidationError:
        raise UsageError(f"model {name!r} is neither a directory nor a Hugging Face id; check it") from None
    if not isinstance(config_path, str):
        return None
    snapshot = Path(config_path).parent
    if _describe_missing_files(snapshot):
        return None
    _fetch_missing_chat_template(name, snapshot)
    return snapshot


def _fetch_missing_chat_template(name: str, snapshot: Path) -> None:
    """Download the chat template only if the cached file listing has one and `snapshot` does not."""
    if (snapshot / _CHAT_TEMPLATE_FILE).exists():
        return
    with suppress(Exception):  # a cached model must still load without a listing or a network
        cached_listing = get_cached_repo_tree(name, revision=snapshot.name)
        if any(file.path == _CHAT_TEMPLATE_FILE for file in cached_listing):
            hf_hub_download(name, _CHAT_TEMPLATE_FILE, revision=snapshot.name)


def _download_snapshot(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=_DOWNLOAD_PATTERNS, ignore_patterns="*/*"))
    except Exception as error:  # the Hub client raises both its own errors and its HTTP library's
        matches = difflib.get_close_matches(name, BUILT_IN_MODELS, n=1, cutoff=_MIN_NAME_SIMILARITY)
        advice = "check the name, the network and your access to it"
        if matches:
            advice = f"did you mean {matches[0]!r}?"
        raise UsageError(
            f"model {name!r} is not built in, a directory or in the Hugging Face cache, and could not be "
            f"downloaded ({type(error).__name__}); {advice}"
        ) from None


def _describe_missing_files(directory: Path) -> str | None:
    """Return what `directory` lacks and the remedy, or None if the checkpoint is complete."""
    if not (directory / "config.json").is_file():
        return "config.json; name a directory written by save_pretrained or by `nextword-bench train`"
    if not all(path.is_file() for path in list_weight_files(directory)):
        return (
            "complete safetensors weights, and pickles are never loaded; save it again with save_pretrained"
        )
    has_vocabulary_file = any(any(directory.glob(pattern)) for pattern in _TOKENIZER_PATTERNS)
    if not has_vocabulary_file and not _has_byte_tokenizer(directory):
        return "tokenizer; save one beside it with tokenizer.save_pretrained"
    return None


def _has_byte_tokenizer(directory: Path) -> bool:
    try:
        tokenizer_config = json.loads((directory / "tokenizer_config.json").read_bytes())
        return tokenizer_config["tokenizer_class"] in _BYTE_TOKENIZERS
    except OSError, ValueError, LookupError, TypeError:
        return False

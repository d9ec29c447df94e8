"""SHA-256 digests of model files."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from nextword_bench.system.cache import get_cache_directory
from nextword_bench.system.filesystem import write_atomically

_MIN_CACHED_BYTES = 1 << 24  # a smaller file is hashed in a few milliseconds
# A second write within one tick of the file system's clock (2 s on FAT) would leave the timestamps unchanged.
_MIN_CACHED_AGE_S = 2


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_cached_file_digest(path: Path) -> str:
    """Return the digest of `path`. A large file is hashed again only if its size or timestamps changed."""
    status = path.stat()
    if status.st_size < _MIN_CACHED_BYTES or time.time() - status.st_ctime < _MIN_CACHED_AGE_S:
        return compute_file_digest(path)
    cache_path = get_cache_directory() / "digests" / hashlib.sha256(bytes(path.resolve())).hexdigest()
    signature = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    with suppress(OSError, UnicodeError):
        cached_signature, _, digest = cache_path.read_text(encoding="ascii").partition("\n")
        if cached_signature == signature:
            return digest
    digest = compute_file_digest(path)
    with suppress(OSError):  # with a read-only cache, the file is hashed every time
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cache_path, f"{signature}\n{digest}".encode())
    return digest

"""The cache directory. Its entries are executable code, so only those that this user alone can write are read.

Every failure of the file system is a cache miss.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from jaxglm import tuning

_SUFFIX = ".jaxglm"
_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.\w+)?\.jaxglm")  # the group matches a temporary file
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def get_cache_directory() -> Path | None:
    """Return the directory that JAXGLM_CACHE_DIR selects, or None if it is empty or there is no home directory."""
    try:
        if (setting := os.environ.get("JAXGLM_CACHE_DIR")) is not None:
            return Path(setting).expanduser() if setting else None
        directory = user_cache_path("jaxglm", appauthor=False)
    except (KeyError, RuntimeError):  # fmt: skip
        return None
    return directory if directory.is_absolute() else None


def _is_private(status: os.stat_result) -> bool:
    """Return whether this user owns a file and no other can write to it. Windows has no such mode bits."""
    return os.name == "nt" or (status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()  # with the key, so that a renamed entry is rejected


def read_entry(directory: Path, key: str) -> bytes | None:
    """Return the payload stored under `key`, or None unless it is present, private and intact."""
    path = directory / f"{key}{_SUFFIX}"
    try:
        if not _is_private(directory.stat()):
            return None
        with path.open("rb") as file:
            # Check the open file too, because the directory could have been replaced since its check.
            content = file.read() if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    if checksum != _compute_checksum(key, payload):
        return None
    with suppress(OSError):
        os.utime(path)  # eviction orders the entries by modification time
    return payload


def write_entry(directory: Path, key: str, payload: bytes) -> None:
    """Store `payload` under `key` atomically, then evict the least recently used entries beyond the size limit."""
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(directory.stat()):
            return
        descriptor, temporary_path = tempfile.mkstemp(_SUFFIX, f"{key}.", directory)
        try:
            with open(descriptor, "wb") as file:
                file.write(_compute_checksum(key, payload) + payload)
            os.replace(temporary_path, directory / f"{key}{_SUFFIX}")
        finally:
            Path(temporary_path).unlink(missing_ok=True)
        _evict_entries(directory)


def _list_entries(directory: Path) -> list[Path]:
    return [path for path in directory.glob(f"*{_SUFFIX}") if _ENTRY_NAME.fullmatch(path.name)]


def _evict_entries(directory: Path) -> None:
    statuses = {}
    for path in _list_entries(directory):
        with suppress(FileNotFoundError):  # another process may have renamed or evicted it
            statuses[path] = path.stat()
    total_bytes = 0
    for path in sorted(statuses, key=lambda path: statuses[path].st_mtime_ns, reverse=True):
        total_bytes += statuses[path].st_size
        if total_bytes > tuning.MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def clear_cache() -> None:
    """Delete the compiled programs that jaxglm has stored on disk, and no other file.

    They are in the directory that `JAXGLM_CACHE_DIR` names or, if that is unset, in the user's cache directory.
    Programs that this process has already loaded stay in memory.

    Raises
    ------
    OSError
        If an entry cannot be deleted.

    Examples
    --------
    >>> import jaxglm as jg
    >>> jg.clear_cache()  # doctest: +SKIP
    """
    if (directory := get_cache_directory()) is not None:
        for path in _list_entries(directory):
            path.unlink(missing_ok=True)

"""The cache directory returns only intact, private entries, stays bounded, and tolerates file system failures."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jaxglm as jg
from jaxglm import tuning
from jaxglm.runtime import cache_store
from jaxglm.runtime.cache_store import get_cache_directory, read_entry, write_entry

KEYS = [f"{index:064x}" for index in range(4)]
KEY, PAYLOAD = KEYS[0], bytes(range(250))


@pytest.fixture
def directory(tmp_path):
    """Return a cache directory with one entry."""
    write_entry(tmp_path / "cache", KEY, PAYLOAD)
    assert read_entry(tmp_path / "cache", KEY) == PAYLOAD
    return tmp_path / "cache"


def get_entry_path(directory, key=KEY):
    return directory / f"{key}.jaxglm"


def test_directory_and_entries_are_for_their_owner_only(directory):
    assert [path.stat().st_mode & 0o777 for path in (directory, *directory.iterdir())] == [0o700, 0o600]


def test_truncated_altered_or_renamed_entry_is_a_miss(directory):
    path = get_entry_path(directory)
    content = path.read_bytes()
    for index in range(len(content)):
        for damaged in (content[:index], content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :]):
            path.write_bytes(damaged)
            assert read_entry(directory, KEY) is None
    path.write_bytes(content)
    path.rename(get_entry_path(directory, KEYS[1]))
    assert read_entry(directory, KEYS[1]) is None


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_directory_that_others_can_write_to_is_neither_read_nor_written(directory, mode):
    directory.chmod(mode)
    write_entry(directory, KEYS[1], PAYLOAD)
    assert read_entry(directory, KEY) is None
    assert list(directory.iterdir()) == [get_entry_path(directory)]


def test_entry_that_others_can_write_to_is_a_miss(directory):
    get_entry_path(directory).chmod(0o666)
    assert read_entry(directory, KEY) is None


def test_directory_of_another_user_is_neither_read_nor_written(directory, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: directory.stat().st_uid + 1)
    write_entry(directory, KEYS[1], PAYLOAD)
    assert read_entry(directory, KEY) is None
    assert list(directory.iterdir()) == [get_entry_path(directory)]


@pytest.mark.parametrize(("target", "code"), [("tempfile.mkstemp", errno.EROFS), ("os.replace", errno.ENOSPC)])
def test_read_only_or_full_disk_keeps_old_entries_and_leaves_no_partial_file(directory, monkeypatch, target, code):
    def raise_os_error(*_):
        raise OSError(code, os.strerror(code))

    for name in (target, "os.utime"):
        monkeypatch.setattr(name, raise_os_error)
    write_entry(directory, KEYS[1], PAYLOAD)
    assert list(directory.iterdir()) == [get_entry_path(directory)]
    assert read_entry(directory, KEY) == PAYLOAD


def test_least_recently_read_entries_and_abandoned_temporary_files_are_evicted(directory, monkeypatch):
    write_entry(directory, KEYS[1], PAYLOAD)
    (directory / f"{KEYS[3]}.abc_12.jaxglm").write_bytes(PAYLOAD)  # as a killed writer leaves it
    for index, path in enumerate(sorted(directory.iterdir())):
        os.utime(path, (index, index))
    assert read_entry(directory, KEYS[3]) is None
    assert read_entry(directory, KEY) == PAYLOAD
    monkeypatch.setattr(tuning, "MAX_CACHE_BYTES", 2 * get_entry_path(directory).stat().st_size)
    write_entry(directory, KEYS[2], PAYLOAD)
    assert sorted(directory.iterdir()) == [get_entry_path(directory), get_entry_path(directory, KEYS[2])]


def test_concurrent_writers_never_expose_a_partial_entry(directory):
    payloads = [bytes([index]) * 100_000 for index in range(64)]

    def write_and_read(payload):
        write_entry(directory, KEY, payload)
        return read_entry(directory, KEY)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(write_and_read, payloads)) <= set(payloads)
    assert list(directory.iterdir()) == [get_entry_path(directory)]


def test_clear_cache_deletes_only_entries(directory, monkeypatch):
    other_files = [directory / name for name in (KEY, "model.jaxglm", "notes.txt")]
    for path in other_files:
        path.touch()
    monkeypatch.setenv("JAXGLM_CACHE_DIR", str(directory))
    jg.clear_cache()
    assert sorted(directory.iterdir()) == other_files
    monkeypatch.setenv("JAXGLM_CACHE_DIR", str(directory / "absent"))
    jg.clear_cache()
    assert not (directory / "absent").exists()


def test_empty_setting_or_missing_home_directory_disables_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXGLM_CACHE_DIR", "")
    assert get_cache_directory() is None
    monkeypatch.delenv("JAXGLM_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert get_cache_directory().is_relative_to(tmp_path)
    monkeypatch.setattr(cache_store, "user_cache_path", lambda *_, **__: Path("~/.cache/jaxglm"))
    assert get_cache_directory() is None

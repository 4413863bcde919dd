"""The compile cache's size limit, and `minphi cache`."""

import errno
import hashlib
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from minphi.kernels.compile import eviction
from minphi.kernels.compile.cache import cached_code
from minphi.kernels.compile.entries import write_entry
from tests.support import run_python

MB = 1 << 20
HASH = hashlib.sha256(b"theirs").hexdigest()


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("MINPHI_CACHE_MB", "1")
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def store(key, size=200_000):
    """Whether it had to be compiled."""
    compiled = []
    assert cached_code(key, lambda: compiled.append(key) or bytes(size)) == bytes(size)
    return bool(compiled)


def age(paths, seconds):
    for path in list(paths):
        then = path.lstat().st_mtime - seconds
        os.utime(path, (then, then), follow_symlinks=False)


def size_of(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


def test_the_entry_used_longest_ago_goes_first(directory):
    for key in "abcdae":
        age(directory.iterdir(), 10)
        store(key)
    assert size_of(directory) <= MB
    assert [store(key) for key in "acdeb"] == [False] * 4 + [True]


def test_what_cannot_fit_is_not_stored_and_evicts_nothing(monkeypatch):
    assert [store("small"), store("large", 2 * MB), store("large", 2 * MB)] == [True] * 3
    monkeypatch.setenv("MINPHI_CACHE_MB", "0")
    assert [store("small"), store("new", 10), store("new", 10)] == [False, True, True]


def test_other_files_are_neither_counted_nor_removed(directory, tmp_path, command):
    for name in (HASH, "notes.txt", "film.partial", f"{HASH}.partial", "my.minphi"):
        (directory / name).write_bytes(bytes(MB))
    (directory / f"{'a' * 64}.minphi").mkdir()
    (directory / f"{'b' * 64}.minphi").symlink_to(directory / "notes.txt")
    theirs = set(directory.iterdir())
    age(theirs, 1e6)
    for key in range(8):
        store(key)
    assert json.loads(command("cache", "--json"))["entries"] == 4
    command("cache", "clear")
    assert set(directory.iterdir()) == theirs


def test_earlier_versions_entries_and_damaged_ones_are_evicted(directory):
    write_entry(directory / HASH, b"code")
    (directory / f"{HASH}.minphi").write_bytes(b"")
    age(old := set(directory.iterdir()), 10)
    for key in range(5):
        store(key)
    assert not old & set(directory.iterdir())


def test_a_killed_writers_file_is_removed_once_it_is_stale(directory):
    run_python("""
        import os
        from minphi.kernels.compile.cache import cached_code
        os.replace = lambda *paths: os._exit(0)
        cached_code("key", lambda: b"code")
    """)
    (partial,) = directory.iterdir()
    store("while it may still be written")
    assert partial.exists()
    age([partial], 2 * 3600)
    store("later")
    assert not partial.exists()


def test_small_writes_seldom_scan_and_still_keep_the_limit(directory, monkeypatch):
    scans, scan = [], eviction.scan
    monkeypatch.setattr(eviction, "scan", lambda path: scans.append(path) or scan(path))
    for key in range(1500):
        store(key, 1000)
    assert len(scans) < 150
    assert MB / 2 < size_of(directory) < 1.2 * MB


def test_a_read_only_cache_costs_only_time(directory, monkeypatch, command):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    store("old")
    with monkeypatch.context() as patch:
        for name in ("utime", "unlink", "replace"):
            patch.setattr(os, name, refuse)
        assert [store("old"), store("new"), store("new")] == [False, True, True]
        assert "Read-only file system; run this as" in command("cache", "clear", status=2)


def test_processes_read_write_evict_and_clear_at_once(directory, tmp_path):
    code = f"""
        import os, random, time
        from pathlib import Path
        from minphi.kernels.compile.cache import cache_directory, cached_code
        from minphi.kernels.compile.eviction import trim
        ready, seed, compiled = Path({str(tmp_path)!r}), os.environ["SEED"], []
        (ready / f"{{seed}}.ready").touch()
        while len(list(ready.glob("*.ready"))) < 3 and time.time() < {time.time() + 60}:
            time.sleep(0.005)
        for turn, key in enumerate(random.Random(seed).choices(range(40), k=400)):
            code = bytes([key]) * 50_000
            assert cached_code(key, lambda: compiled.append(key) or code) == code
            if turn % 150 == 100:
                assert not trim(cache_directory(), 0)
        print(len(compiled))
    """
    with ThreadPoolExecutor(3) as pool:
        compiled = list(pool.map(lambda seed: int(run_python(code, SEED=seed)), "123"))
    assert all(40 < count < 400 for count in compiled)
    assert 0 < size_of(directory) <= MB
    assert {path.suffix for path in directory.iterdir()} == {".minphi"}


@pytest.mark.parametrize("value", ["-1", "1.5", "lots"])
def test_a_bad_limit_is_refused(value, monkeypatch, command):
    monkeypatch.setenv("MINPHI_CACHE_MB", value)
    message = f"MINPHI_CACHE_MB='{value}' is not valid; set it to an integer of 0 or more"
    with pytest.raises(ValueError, match=message):
        store("key")
    assert message in command("cache", status=2) and message in command("info", status=2)


@pytest.mark.parametrize("clear", ["clear", "--clear"])
def test_the_command_shows_and_clears(clear, directory, command):
    store("a"), store("b")
    state = {"directory": str(directory), "entries": 2, "bytes": size_of(directory)}
    assert json.loads(command("cache", "--json")) == state | {"limit_bytes": MB}
    assert f"{directory} entries 2 size 0.4 MB limit 1 MB" in " ".join(command("cache").split())
    assert "cache limit 1 MB" in " ".join(command("info").split())
    assert json.loads(command("cache", clear, "--json"))["entries"] == 0
    assert not any(directory.iterdir())


def test_the_command_without_a_directory(directory, command):
    directory.rmdir()
    assert json.loads(command("cache", "clear", "--json"))["entries"] == 0
    assert not directory.exists()
    directory.write_text("a file")
    assert "is not a directory; set MINPHI_CACHE_DIR" in command("cache", status=2)

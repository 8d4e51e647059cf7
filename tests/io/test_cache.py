import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest

from jslide.data import loading
from jslide.data.sources import read_training
from jslide.io import cache
from jslide.io.options import ReadOptions


@pytest.fixture
def parses(monkeypatch):
    calls, parse = [], loading._parse
    monkeypatch.setattr(loading, "_parse", lambda *given: calls.append(given) or parse(*given))
    return calls


def read(path, **options):
    result = read_training(path, ReadOptions(**options))
    cache.wait_for_writes()
    return result


def values(path, **options):
    return read(path, **options)[0].features.data.tolist()


@pytest.mark.parametrize("content", ["1 2:1\n0,4 0:3\n", "title,tags\ngreen tea,é\niron tea,b\n"])
def test_a_second_read_is_the_same_without_parsing(content, write, parses, as_rows):
    path = write(content)
    (first, schema), (second, again) = read(path), read(path)
    assert len(parses) == 1
    assert as_rows(first) == as_rows(second)
    assert (schema.label_names, schema.options) == (again.label_names, again.options)
    assert first.largest_label_line == second.largest_label_line
    for data in (first, second):
        with contextlib.suppress(ValueError):  # what the cache holds is read-only
            data.features.data[:] = 0
    assert as_rows(read(path)[0]) == as_rows(read(path, cache=False)[0])


def test_the_off_switch_leaves_no_trace(write, cache_dir):
    assert values(write("1 2:5\n"), cache=False) == [5]
    assert not cache_dir.exists()


def test_other_settings_get_their_own_entry(write):
    path = write("__label__a green tea\n")
    assert [read(path, ngrams=n)[1].features for n in (1, 2, 1)] == [2, 3, 2]


def test_a_change_of_equal_size_and_date_is_seen(write):
    before = write("1 2:5\n").stat()
    assert values(path := write("1 2:5\n")) == [5]
    os.utime(write("1 2:6\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert values(path) == [6]


def test_a_change_within_one_tick_of_the_clock_is_seen(write, monkeypatch):
    monkeypatch.setattr(cache, "_stamp", lambda paths: [])
    monkeypatch.setattr(cache, "SETTLE_SECONDS", 3600)
    assert values(write("1 2:5\n")) == [5]
    assert values(write("1 2:6\n")) == [6]


def test_a_change_to_an_old_file_is_seen(write, monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_SECONDS", -1)
    assert values(write("1 2:5\n")) == [5]
    assert values(write("1 2:60\n")) == [60]


def test_a_file_that_changes_while_it_is_read_is_not_kept(write, cache_dir):
    path = write("old")
    cache.cached([str(path)], {}, lambda: write("newer") and cache.Entry({}, {"a": pa.array([1])}))
    cache.wait_for_writes()
    assert not list(cache_dir.rglob("*.entry"))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-7], lambda b: b"\x01" + b[1:], lambda b: b[:-20] + b"x" + b[-19:]]
)
def test_a_damaged_entry_is_replaced(damage, write, cache_dir, parses):
    read(path := write("1 2:5\n"))
    (entry,) = cache_dir.rglob("*.entry")
    entry.write_bytes(damage(entry.read_bytes()))
    assert values(path) == values(path) == [5]
    assert len(parses) == 2


@pytest.mark.filterwarnings("error")  # a writer's exception would surface only as a warning
@pytest.mark.parametrize(
    ("call", "code"),
    [
        ("pyarrow.ipc.new_stream", errno.EROFS),
        ("pyarrow.ipc.new_stream", errno.EACCES),
        ("os.replace", errno.ENOSPC),
    ],
)
def test_a_read_only_or_full_disk_is_no_failure(call, code, write, cache_dir, monkeypatch):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, fail)
    assert values(write("1 2:5\n")) == [5]
    assert not list((cache_dir / "data").iterdir())


def test_a_nearly_full_disk_is_left_alone(write, cache_dir, monkeypatch):
    monkeypatch.setattr(cache, "SPARE_BYTES", 1 << 62)
    assert values(write("1 2:5\n")) == [5]
    assert not list((cache_dir / "data").iterdir())


def test_a_file_in_place_of_the_folder_is_no_failure(write):
    write("", "cache")
    assert values(write("1 2:5\n")) == [5]


def test_two_runs_at_once_leave_one_good_entry(write, cache_dir, parses, monkeypatch):
    path, both_writing, rename = write("1 2:5\n"), threading.Barrier(2, timeout=30), os.replace
    monkeypatch.setattr("os.replace", lambda *paths: (both_writing.wait(), rename(*paths)))
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(read_training, [path] * 2, [ReadOptions()] * 2))
    cache.wait_for_writes()
    assert [data.features.data.tolist() for data, _ in runs] == [[5], [5]]
    assert values(path) == [5]
    assert len(parses) == 2
    assert [file.suffix for file in (cache_dir / "data").iterdir()] == [".entry"]


@pytest.mark.parametrize("bound", ["MAX_ENTRIES", "MAX_BYTES"])
def test_the_least_recently_used_entry_goes(bound, write, cache_dir, parses, monkeypatch):
    old, recent, new = (write("1 2:5\n", name) for name in "abc")
    read(old)
    (entry,) = cache_dir.rglob("*.entry")
    monkeypatch.setattr(cache, bound, 2 if bound == "MAX_ENTRIES" else 2.5 * entry.stat().st_size)
    abandoned = write("", "cache/data/killed.partial")
    for path in (entry, abandoned):
        os.utime(path, (1, 1))
    for path in (recent, new, recent, new):
        read(path)
    assert len(parses) == 3
    assert not entry.exists()
    assert not abandoned.exists()


def test_the_folder_follows_the_environment(cache_dir, tmp_path, monkeypatch):
    assert cache.cache_folder() == cache_dir
    monkeypatch.delenv("JSLIDE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "jslide"

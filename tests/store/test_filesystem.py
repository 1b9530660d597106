import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from coldfold_common.errors import AlreadyExistsError, ColdfoldError
from coldfold_storage.runtime import DAY
from coldfold_storage.store.filesystem import TEMPORARY_DIRECTORY, FilesystemStore


def make_failing_call(code):
    def call(*_):
        raise OSError(code, os.strerror(code))

    return call


def test_content_is_synced_before_its_name_and_every_new_name_after(tmp_path, monkeypatch):
    events = []
    link = os.link
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.readlink(f"/proc/self/fd/{file}")))
    monkeypatch.setattr(os, "link", lambda source, target: (link(source, target), events.append("named")))
    root = tmp_path / "new" / "repository"
    FilesystemStore(root).create("a/b/key", b"x")
    named = events.index("named")
    assert os.path.dirname(events[named - 1]) == str(root / TEMPORARY_DIRECTORY)
    assert {str(tmp_path), str(root.parent)} <= set(events[:named])
    assert set(events[named + 1 :]) == {str(root / "a/b"), str(root / "a"), str(root)}


def test_writes_are_create_only_without_hard_links(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "link", make_failing_call(errno.EPERM))
    store = FilesystemStore(tmp_path)
    store.create("a/key", b"first")
    with pytest.raises(AlreadyExistsError):
        store.create("a/key", b"second")
    assert store.get("a/key") == b"first"
    assert os.listdir(tmp_path / TEMPORARY_DIRECTORY) == []


def test_a_full_disk_is_reported_and_leaves_nothing(tmp_path, monkeypatch):
    store = FilesystemStore(tmp_path)
    store.create("first", b"x")
    monkeypatch.setattr(os, "fsync", make_failing_call(errno.ENOSPC))
    with pytest.raises(ColdfoldError, match="No space left on device; free some space"):
        store.create("second", b"x")
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["first"]


def test_a_file_in_place_of_the_directory_is_reported(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ColdfoldError, match="Not a directory"):
        FilesystemStore(tmp_path / "file").create("key", b"")


def test_stale_temporary_files_are_hidden_and_deleted_after_a_day(tmp_path):
    temporary = tmp_path / TEMPORARY_DIRECTORY
    temporary.mkdir()
    for name, age_seconds in {"old": 1.1 * DAY, "in-use": 0.9 * DAY}.items():
        (temporary / name).touch()
        os.utime(temporary / name, (0, time.time() - age_seconds))
    store = FilesystemStore(tmp_path)
    store.create("key", b"")
    assert [info.key for info in store.list("")] == ["key"]
    assert os.listdir(temporary) == ["in-use"]


def test_removing_empty_directories_does_not_fail_concurrent_writers(tmp_path):
    def churn(name):
        store = FilesystemStore(tmp_path)
        for _ in range(100):
            store.create(f"a/b/c/{name}", b"x")
            assert f"a/b/c/{name}" in [info.key for info in store.list("a/")]
            store.delete([f"a/b/c/{name}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert os.listdir(tmp_path) == [TEMPORARY_DIRECTORY]


def test_the_first_key_opens_only_the_directories_on_its_path(tmp_path, monkeypatch):
    store = FilesystemStore(tmp_path)
    for directory in range(5):
        store.create(f"commits/{directory}/1", b"")
    opened = []
    scandir = os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(path) or scandir(path))
    assert next(store.list("commits/")).key == "commits/0/1"
    assert len(opened) == 2

"""What every store must do."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from coldfold_common.errors import AlreadyExistsError, ColdfoldError, NotFoundError
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.caching import CachingStore
from coldfold_storage.store.locations import open_backend, probe_create_only
from coldfold_storage.store.memory import MemoryStore
from coldfold_storage.store.retrying import RetryingStore

STORES = ["directory", "memory", "caching", "moto", "seaweed", "azurite"]


@pytest.fixture(params=STORES)
def store(request, tmp_path):
    if request.param == "memory":
        return MemoryStore(Runtime())
    if request.param == "caching":
        return CachingStore(MemoryStore(Runtime()), ("data/",))
    if request.param == "directory":
        return open_backend(str(tmp_path / "repository"))
    return open_backend(request.getfixturevalue(f"{request.param}_bucket"))


def list_keys(store, prefix=""):
    return [info.key for info in store.list(prefix)]


def test_any_buffer_round_trips(store):
    large = random.Random(1).randbytes(17 << 20)
    buffers = [b"", b"x", bytearray(b"abc"), memoryview(b"abcdef")[2:5], memoryview(np.arange(9)), large]
    for index, data in enumerate(buffers):
        store.create(f"data/{index}", data)
        assert bytes(store.get(f"data/{index}")) == bytes(data)
        assert store.head(f"data/{index}").size_bytes == len(bytes(data))


def test_ranges_act_like_slices(store):
    for key, data in {"ten": b"0123456789", "empty": b""}.items():
        store.create(key, data)
        for start in (0, 3, 9, 10, 11):
            for end in (None, 0, 3, 4, 10, 1 << 20):
                assert store.get(key, start, end) == data[start:end], (key, start, end)


def test_an_absent_key_is_not_found(store):
    store.create("a/b/c", b"x")
    for key in ("absent", "a/b/d", "a/b/c/d"):
        for arguments in ((), (0, 5), (3, 3)):
            with pytest.raises(NotFoundError, match=key):
                store.get(key, *arguments)
        with pytest.raises(NotFoundError):
            store.head(key)


def test_nothing_is_overwritten(store):
    store.create("key", b"first")
    for data in (b"first", b"other"):
        with pytest.raises(AlreadyExistsError):
            store.create("key", data)
    assert store.get("key") == b"first"
    probe_create_only(RetryingStore(store, Runtime()), "probe")


# moto's conditional write is not atomic.
@pytest.mark.parametrize("store", [name for name in STORES if name != "moto"], indirect=True)
def test_a_race_has_one_winner(store):
    writer_count = 3
    contended_keys = [f"commits/{index}/commit" for index in range(12)]
    start = threading.Barrier(writer_count * len(contended_keys))
    retrying = RetryingStore(store, Runtime())

    def try_create(key, writer):
        start.wait()
        try:
            retrying.create(key, bytes([writer]) * 1000)
        except AlreadyExistsError:
            return False
        return True

    # All at once, because SeaweedFS makes each loser wait a second or more.
    with ThreadPoolExecutor(start.parties) as pool:
        races = {
            key: [pool.submit(try_create, key, writer) for writer in range(writer_count)]
            for key in contended_keys
        }
    for key, race in races.items():
        (winner,) = [writer for writer, result in enumerate(race) if result.result()]
        assert store.get(key) == bytes([winner]) * 1000


def test_a_list_is_in_key_order_and_stays_below_its_prefix(store):
    names = ["s/a-b", "s/b/1", "s/b/2/x", "s/b/3", "s/b0", "s/b_c/1", "s2/a", "top"]
    for name in reversed(names):
        store.create(name, name.encode())
    assert [(info.key, info.size_bytes) for info in store.list("")] == [(name, len(name)) for name in names]
    assert list_keys(store, "s/") == names[:-2]
    assert list_keys(store, "s/b/") == ["s/b/1", "s/b/2/x", "s/b/3"]
    assert list_keys(store, "absent/") == list_keys(store, "top/") == []


@pytest.mark.parametrize("store", ["directory", "memory", "seaweed"], indirect=True)
def test_lists_and_deletes_span_pages(request, store):
    names = [f"data/{system}/{index:03d}" for system in ("web", "web-2", "web.b") for index in range(700)]
    list(Runtime().map(lambda name: store.create(name, b""), names, workers=4))
    listed = list_keys(store, "data/")
    assert sorted(listed) == sorted(names)
    if request.node.callspec.id != "seaweed":
        assert listed == sorted(names)
    store.delete(names[1:])
    assert list_keys(store) == names[:1]


def test_modified_is_the_time_of_the_write(store):
    before = time.time()
    store.create("key", b"x")
    for info in (store.head("key"), *store.list("")):
        assert before - 2 <= info.modified <= time.time() + 2


def test_delete_ignores_absent_keys_and_allows_recreation(store):
    for index in range(8):
        store.create(f"a/{index}", b"old")
    store.delete([])
    store.delete(["absent", "a/0", "a/1", "b/absent", "a/2", "a/2", "a/4", "a/5", "a/6", "a/7"])
    store.delete(["absent"])
    assert list_keys(store) == ["a/3"]
    store.create("a/0", b"new")
    assert store.get("a/0") == b"new"


def test_unusual_characters_stay_as_they_are(store):
    names = sorted(["k/a b", "k/a+b=c&d", "k/100%25", "k/é", "k/what?#"])
    for name in names:
        store.create(name, name.encode())
        assert store.get(name) == name.encode()
    assert list_keys(store) == names
    store.delete(names)
    assert list_keys(store) == []


def test_keys_cannot_leave_the_repository(store):
    for key in ("", "../x", "a/../../x", "/x", "a//b", "a/", "a/.hidden", "a\0b"):
        for call in (
            lambda key: store.create(key, b""),
            store.get,
            store.head,
            lambda key: store.delete([key]),
        ):
            with pytest.raises(ColdfoldError, match="not a valid"):
                call(key)
    with pytest.raises(ColdfoldError, match="not a valid"):
        list_keys(store, "../")


@pytest.mark.parametrize(
    ("server", "hot", "others"),
    [
        ("moto", "STANDARD", ["STANDARD_IA", "GLACIER_IR"]),
        ("seaweed", "STANDARD", ["STANDARD_IA", "GLACIER_IR"]),
        ("azurite", "Hot", ["Cool", "Cold"]),
    ],
)
def test_the_server_records_the_class(request, server, hot, others):
    location = request.getfixturevalue(f"{server}_bucket")
    store = open_backend(location)
    store.create(hot, b"x")
    for name in others:
        store.create(name, b"x", name)
        assert store.get(name) == b"x"
    stored = request.getfixturevalue(f"{server}_server").get_storage_classes(location)
    assert stored == {name: name for name in (hot, *others)}

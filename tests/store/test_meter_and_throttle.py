import pickle

import pytest

from coldfold_common.errors import NotFoundError, UsageError
from coldfold_storage.runtime import Runtime
from coldfold_storage.store import caching
from coldfold_storage.store.memory import MemoryStore
from coldfold_storage.store.metered import MeteredStore, OperationUsage, StoreRequest, StoreUsage
from coldfold_storage.store.throttled import BURST_SECONDS, ThrottledStore
from tests.runtimes import ManualRuntime


def test_every_request_is_counted_and_observed():
    requests = []
    store = MeteredStore(MemoryStore(Runtime()), requests.append)
    store.create("hot", b"12345")
    before = store.usage
    store.create("cold", b"123", "GLACIER_IR")
    store.get("hot", 1, 3)
    with pytest.raises(NotFoundError):
        store.head("absent")
    assert not list(store.list("empty/"))
    store.delete(["hot"])

    assert requests == [
        StoreRequest("create", "hot", 5),
        StoreRequest("create", "cold", 3, "GLACIER_IR"),
        StoreRequest("get", "hot", 2),
        StoreRequest("head", "absent", succeeded=False),
        StoreRequest("list", "empty/"),
        StoreRequest("delete", "hot"),
    ]
    used = pickle.loads(pickle.dumps(store.usage - before))
    assert used == StoreUsage(
        OperationUsage(1, 3),
        OperationUsage(1, 2),
        OperationUsage(1),
        OperationUsage(1),
        OperationUsage(1),
        {"GLACIER_IR": OperationUsage(1, 3)},
    )
    assert before + used == store.usage


def test_threads_lose_no_count_and_a_list_costs_its_pages():
    store = MeteredStore(MemoryStore(Runtime()))
    list(Runtime().map(lambda index: store.create(str(index), b"12"), range(2001)))
    assert store.usage.create == store.usage.create_by_class[""] == OperationUsage(2001, 4002)
    next(store.list(""))
    assert store.usage.list.requests == 1
    list(store.list(""))
    assert store.usage.list.requests == 1 + 3


def test_each_direction_has_its_own_rate_and_a_small_burst():
    runtime = ManualRuntime(time=0)
    store = ThrottledStore(MemoryStore(runtime), runtime, 100, 1000)
    for index in range(10):
        store.create(str(index), bytes(500))
    assert runtime.now() == pytest.approx(50)
    for index in range(10):
        store.get(str(index))
        store.get(str(index), 100, 200)
    assert runtime.now() == pytest.approx(50 + 6 - BURST_SECONDS)


def test_a_range_past_the_end_is_charged_for_the_returned_bytes():
    runtime = ManualRuntime(time=0)
    store = ThrottledStore(MemoryStore(runtime), runtime, None, 1000)
    store.create("config", bytes(500))
    store.get("config", 0, 1 << 20)
    assert runtime.now() == pytest.approx(0.5)


def test_a_limit_of_zero_is_refused():
    with pytest.raises(UsageError):
        ThrottledStore(MemoryStore(Runtime()), Runtime(), 0)


def test_only_the_newest_written_metadata_is_cached(monkeypatch):
    monkeypatch.setattr(caching, "MAX_BYTES", 40)
    metered = MeteredStore(MemoryStore(Runtime()))
    store = caching.CachingStore(metered, ("data/",))
    for key in ("old", "a", "b", "c", "d", "data/x"):
        store.create(key, bytes(10))
    store.create("large", bytes(11))

    def count_downloads(key):
        before = metered.usage.get.requests
        assert store.get(key, 2, 5) == bytes(3)
        return metered.usage.get.requests - before

    assert [count_downloads(key) for key in ("a", "d", "old", "data/x", "large")] == [0, 0, 1, 1, 1]

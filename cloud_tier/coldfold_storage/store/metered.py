"""Counts requests as a provider bills them: every attempt, and one list request for each 1,000 keys."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, NamedTuple, Self, get_args

import msgspec

from coldfold_storage.store.base import KEYS_PER_REQUEST, Bytes, ObjectInfo, Store

Operation = Literal["create", "get", "head", "list", "delete"]


class StoreRequest(NamedTuple):
    """One attempted request. A bulk delete is reported once for each key; for a list, `key` is the prefix."""

    operation: Operation
    key: str
    size_bytes: int = 0
    storage_class: str | None = None
    succeeded: bool = True


class OperationUsage(msgspec.Struct, frozen=True):
    """The request count and the transferred bytes of one operation."""

    requests: int = 0
    size_bytes: int = 0

    def __add__(self, other: Self) -> OperationUsage:
        return OperationUsage(self.requests + other.requests, self.size_bytes + other.size_bytes)

    def __sub__(self, other: Self) -> OperationUsage:
        return OperationUsage(self.requests - other.requests, self.size_bytes - other.size_bytes)


class StoreUsage(msgspec.Struct, frozen=True):
    """Immutable usage totals. Subtract an earlier value to get the usage in between."""

    create: OperationUsage = OperationUsage()
    get: OperationUsage = OperationUsage()
    head: OperationUsage = OperationUsage()
    list: OperationUsage = OperationUsage()
    delete: OperationUsage = OperationUsage()
    create_by_class: dict[str, OperationUsage] = {}
    """Writes to the default (hot) class are under the empty key."""

    @property
    def requests(self) -> int:
        return (self.create + self.get + self.head + self.list + self.delete).requests

    def __add__(self, other: Self) -> StoreUsage:
        return self._combine(other, OperationUsage.__add__)

    def __sub__(self, other: Self) -> StoreUsage:
        return self._combine(other, OperationUsage.__sub__)

    def _combine(self, other: Self, combine: Callable[..., OperationUsage]) -> StoreUsage:
        zero = OperationUsage()
        by_class = {
            name: combine(self.create_by_class.get(name, zero), other.create_by_class.get(name, zero))
            for name in self.create_by_class | other.create_by_class
        }
        return StoreUsage(
            **{name: combine(getattr(self, name), getattr(other, name)) for name in get_args(Operation)},
            create_by_class={name: usage for name, usage in by_class.items() if usage != zero},
        )


class MeteredStore:
    """Accumulates `usage`, and calls `observer` after each request on the thread that made it."""

    def __init__(self, inner: Store, observer: Callable[[StoreRequest], None] | None = None) -> None:
        self.usage = StoreUsage()
        self.observer = observer
        self._inner = inner
        self._lock = threading.Lock()

    def add(self, usage: StoreUsage) -> None:
        """Add the usage of another process, such as a Spark executor."""
        with self._lock:
            self.usage += usage

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        with self._record_failure(StoreRequest("create", key, storage_class=storage_class)):
            self._inner.create(key, data, storage_class)
        self._record_request(StoreRequest("create", key, memoryview(data).nbytes, storage_class))

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        with self._record_failure(StoreRequest("get", key)):
            data = self._inner.get(key, start, end)
        self._record_request(StoreRequest("get", key, len(data)))
        return data

    def head(self, key: str) -> ObjectInfo:
        with self._record_failure(StoreRequest("head", key)):
            info = self._inner.head(key)
        self._record_request(StoreRequest("head", key))
        return info

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        key_count = 0
        with self._record_failure(StoreRequest("list", prefix)):
            for info in self._inner.list(prefix):
                if key_count % KEYS_PER_REQUEST == 0:
                    self._record_request(StoreRequest("list", prefix))
                key_count += 1
                yield info
        if not key_count:
            self._record_request(StoreRequest("list", prefix))

    def delete(self, keys: Sequence[str]) -> None:
        succeeded = False
        try:
            self._inner.delete(keys)
            succeeded = True
        finally:
            for key in keys:
                self._record_request(StoreRequest("delete", key, succeeded=succeeded))

    @contextmanager
    def _record_failure(self, request: StoreRequest) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._record_request(request._replace(succeeded=False))
            raise

    def _record_request(self, request: StoreRequest) -> None:
        usage = OperationUsage(1, request.size_bytes)
        with self._lock:
            changes: dict[str, object] = {request.operation: getattr(self.usage, request.operation) + usage}
            if request.operation == "create":
                name, by_class = request.storage_class or "", self.usage.create_by_class
                changes["create_by_class"] = by_class | {name: by_class.get(name, OperationUsage()) + usage}
            self.usage = msgspec.structs.replace(self.usage, **changes)
        if self.observer:
            self.observer(request)

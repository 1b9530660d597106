"""A write-through cache, so that a process that is both agent and job does not download its own uploads."""

import threading
from collections.abc import Sequence

from coldfold_storage.store.base import Bytes, Store

MAX_BYTES = 16 << 20


class CachingStore:
    """Serves `get` from the most recently created objects. Objects are immutable, so none can be stale.

    `head` and `list` bypass the cache, because another process may have deleted an object.
    """

    def __init__(self, inner: Store, except_prefixes: tuple[str, ...]) -> None:
        self._inner, self._except_prefixes = inner, except_prefixes
        self.head, self.list = inner.head, inner.list
        self._objects: dict[str, bytes] = {}
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        self._inner.create(key, data, storage_class)
        if key.startswith(self._except_prefixes) or memoryview(data).nbytes > MAX_BYTES // 4:
            return
        with self._lock:
            self._evict_object(key)
            self._objects[key] = bytes(data)
            self._cached_bytes += len(self._objects[key])
            while self._cached_bytes > MAX_BYTES:
                self._evict_object(next(iter(self._objects)))

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        data = self._objects.get(key)
        return self._inner.get(key, start, end) if data is None else data[start:end]

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._evict_object(key)
        self._inner.delete(keys)

    def _evict_object(self, key: str) -> None:
        self._cached_bytes -= len(self._objects.pop(key, b""))

"""Bandwidth limits. They apply to the average rate: each request is still sent at the link's speed."""

import threading

from coldfold_common.errors import UsageError
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.base import Bytes, Store

BURST_SECONDS = 0.25
"""The capacity of the token bucket, so that the time spent on a transfer is not also slept."""
MAX_UNQUEUED_BYTES = 256
"""An upload this small, such as a heartbeat, consumes tokens but does not wait behind queued containers."""


class _RateLimiter:
    """A token bucket that all threads share. A rate of None is unlimited."""

    def __init__(self, runtime: Runtime, bytes_per_second: float | None) -> None:
        if bytes_per_second is not None and not bytes_per_second > 0:
            raise UsageError(f"a bandwidth limit must be above zero, not {bytes_per_second}")
        self._runtime = runtime
        self._bytes_per_second = bytes_per_second
        self._ready_time = runtime.now()
        self._lock = threading.Lock()

    def acquire_bytes(self, size_bytes: int, *, skip_queue: bool = False) -> None:
        if self._bytes_per_second is None:
            return
        with self._lock:
            now = self._runtime.now()
            self._ready_time = (
                max(self._ready_time, now - BURST_SECONDS) + size_bytes / self._bytes_per_second
            )
            wait_seconds = self._ready_time - now
        if wait_seconds > 0 and not skip_queue:
            self._runtime.sleep(wait_seconds)


class ThrottledStore:
    """Limits uploads and downloads separately, by sleeping before a write and after a read."""

    def __init__(
        self,
        inner: Store,
        runtime: Runtime,
        upload_bytes_per_second: float | None = None,
        download_bytes_per_second: float | None = None,
    ) -> None:
        self._inner = inner
        self.head, self.list, self.delete = inner.head, inner.list, inner.delete
        self._upload = _RateLimiter(runtime, upload_bytes_per_second)
        self._download = _RateLimiter(runtime, download_bytes_per_second)

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        size_bytes = memoryview(data).nbytes
        self._upload.acquire_bytes(size_bytes, skip_queue=size_bytes <= MAX_UNQUEUED_BYTES)
        self._inner.create(key, data, storage_class)

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        data = self._inner.get(key, start, end)
        self._download.acquire_bytes(len(data))
        return data

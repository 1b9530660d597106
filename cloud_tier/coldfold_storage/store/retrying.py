"""Retries transient failures with exponential backoff, and resolves writes whose response was lost."""

from collections.abc import Callable, Iterator, Sequence

from coldfold_common.errors import AlreadyExistsError, NotFoundError, TransientError
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.base import Bytes, ObjectInfo, Store, UnreachableError

INITIAL_DELAY_SECONDS = 0.1
MAX_DELAY_SECONDS = 30.0
MAX_ATTEMPTS = 16
"""The backoff delays add up to about three minutes."""
MAX_FIRST_CONNECTION_ATTEMPTS = 3
"""A store that has never responded is more likely mistyped than restarting."""


class RetryingStore:
    """Repeats each request that raises TransientError, up to MAX_ATTEMPTS times."""

    def __init__(self, inner: Store, runtime: Runtime) -> None:
        self._inner = inner
        self._runtime = runtime
        self._has_responded = False

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        def try_create() -> None:
            try:
                self._inner.create(key, data, storage_class)
            except AlreadyExistsError:
                if not self._has_content(key, data):
                    raise

        self._retry(try_create)

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        return self._retry(lambda: self._inner.get(key, start, end))

    def head(self, key: str) -> ObjectInfo:
        return self._retry(lambda: self._inner.head(key))

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        # A list restarts after a failure. Servers order prefixes differently, but agree on the order of
        # the names within one, so the last name of each prefix tells which keys were already yielded.
        last_names: dict[str, str] = {}
        restarted = False
        failure_count = 0
        while True:
            try:
                for info in self._inner.list(prefix):
                    parent, _, name = info.key.rpartition("/")
                    if not restarted or name > last_names.get(parent, ""):
                        self._has_responded = True
                        last_names[parent], failure_count = name, 0
                        yield info
                return
            except TransientError as error:
                restarted = True
                failure_count += 1
                self._back_off_or_raise(error, failure_count)

    def delete(self, keys: Sequence[str]) -> None:
        self._retry(lambda: self._inner.delete(keys))

    def _has_content(self, key: str, data: Bytes) -> bool:
        try:
            # Compare the size first, because reading a cold object is billed by the byte.
            has_same_size = self._inner.head(key).size_bytes == memoryview(data).nbytes
            return has_same_size and bytes(self._inner.get(key)) == bytes(data)
        except NotFoundError:
            # S3 returns 409 while a concurrent write is in flight, and that write may still fail.
            raise TransientError(f"cannot write {key}: another write to it is in progress") from None

    def _retry[Result](self, request: Callable[[], Result]) -> Result:
        failure_count = 0
        while True:
            try:
                result = request()
            except TransientError as error:
                failure_count += 1
                self._back_off_or_raise(error, failure_count)
            else:
                self._has_responded = True
                return result

    def _back_off_or_raise(self, error: TransientError, failure_count: int) -> None:
        never_reached = isinstance(error, UnreachableError) and not self._has_responded
        if failure_count >= (MAX_FIRST_CONNECTION_ATTEMPTS if never_reached else MAX_ATTEMPTS):
            raise type(error)(f"{error} (tried {failure_count} times)") from error
        delay_seconds = min(INITIAL_DELAY_SECONDS * 2 ** (failure_count - 1), MAX_DELAY_SECONDS)
        self._runtime.sleep(delay_seconds * (0.5 + self._runtime.random_bytes(1)[0] / 510))

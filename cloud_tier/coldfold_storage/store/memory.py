"""The in-memory backend, for `estimate`, tests and simulations."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from coldfold_common.errors import AlreadyExistsError, NotFoundError
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.base import Bytes, ObjectInfo, validate_key, validate_prefix


class StoredObject(NamedTuple):
    """The content and metadata of one object."""

    data: bytes
    storage_class: str | None
    modified: float


class MemoryStore:
    """A Store in a dictionary. `runtime` supplies the modification times."""

    def __init__(self, runtime: Runtime) -> None:
        self.objects: dict[str, StoredObject] = {}
        self._runtime = runtime
        self._lock = threading.Lock()

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        stored = StoredObject(bytes(data), storage_class, self._runtime.now())
        with self._lock:
            if validate_key(key) in self.objects:
                raise AlreadyExistsError(key)
            self.objects[key] = stored

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        return self._get_object(key).data[start:end]

    def head(self, key: str) -> ObjectInfo:
        stored = self._get_object(key)
        return ObjectInfo(key, len(stored.data), stored.modified)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        validate_prefix(prefix)
        with self._lock:
            infos = [
                ObjectInfo(key, len(stored.data), stored.modified)
                for key, stored in self.objects.items()
                if key.startswith(prefix)
            ]
        return iter(sorted(infos))

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self.objects.pop(validate_key(key), None)

    def _get_object(self, key: str) -> StoredObject:
        if (stored := self.objects.get(validate_key(key))) is None:
            raise NotFoundError(key)
        return stored

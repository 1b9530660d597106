"""The object store interface, with the errors and the key syntax that all backends share."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from coldfold_common.errors import ColdfoldError, NotFoundError, TransientError

Bytes = bytes | bytearray | memoryview

KEYS_PER_REQUEST = 1000
"""The maximum key count of one list or bulk-delete request."""


class AccessDeniedError(ColdfoldError):
    """The credentials are valid, but lack the permission for this request."""


class OfflineError(ColdfoldError):
    """The object is in an archive storage class, and must be rehydrated before it can be read."""


class UnreachableError(TransientError):
    """No connection was made, so the request had no effect."""


class ObjectInfo(NamedTuple):
    """An object's metadata. `modified` is a Unix timestamp from the store's clock."""

    key: str
    size_bytes: int
    modified: float


class Bucket(NamedTuple):
    """A cloud bucket and the repository's `prefix` in it, which is empty or ends in a slash."""

    scheme: str
    name: str
    prefix: str

    def __str__(self) -> str:
        return f"{self.scheme}://{self.name}/{self.prefix}".removesuffix("/")


class Store(Protocol):
    """A thread-safe store of immutable objects."""

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        """Write a new object atomically and durably, in one request. The default class is the hot one.

        Raises AlreadyExistsError if `key` exists. RetryingStore treats an object with the same content
        as success, since an earlier attempt may have written it.
        """

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        """Read bytes [start, end), or fewer if the object ends before `end`. Raises NotFoundError."""

    def head(self, key: str) -> ObjectInfo:
        """Return the object's metadata. Raises NotFoundError."""

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        """Yield the objects below `prefix` (empty, or ending in "/") in key order, fetching pages lazily.

        SeaweedFS sorts differently if one path component is a prefix of another: "a/" before "a-b/".
        """

    def delete(self, keys: Sequence[str]) -> None:
        """Delete all `keys` before returning. An absent key is not an error."""


def get_stored_size(store: Store, key: str) -> int | None:
    """Return the object's size in bytes, or None if it does not exist."""
    try:
        return store.head(key).size_bytes
    except NotFoundError:
        return None


def is_valid_key(text: str) -> bool:
    """Return True if `text` is printable, and none of its components is empty or starts with a dot."""
    # A directory reserves such names: "..", which leaves the repository, temporary files, ".snapshot".
    return text.isprintable() and all(name and name[0] != "." for name in text.split("/"))


def validate_key(key: str) -> str:
    """Return `key`, or raise if it fails `is_valid_key`."""
    if not is_valid_key(key):
        raise ColdfoldError(f"{key!r} is not a valid object key")
    return key


def validate_prefix(prefix: str) -> str:
    """Return `prefix`, or raise unless it is empty or a key followed by a slash."""
    if prefix and not (prefix.endswith("/") and is_valid_key(prefix[:-1])):
        raise ColdfoldError(f"{prefix!r} is not a valid key prefix")
    return prefix

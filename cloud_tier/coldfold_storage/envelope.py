"""The envelope of every metadata object: a version, a checksum bound to the object's key, MessagePack."""

import struct
from typing import ClassVar, Self

import msgspec
import xxhash
import zstandard

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_storage.store.base import Bytes, Store

FORMAT_VERSION = 1

_MAGIC = b"CFLD"
_HEADER = struct.Struct("<4sQH")
_CHECKSUMMED_OFFSET = 12


class NewerFormatError(ColdfoldError):
    """An object was written by a later version of Coldfold."""

    @classmethod
    def check_version(cls, key: str, version: int) -> None:
        """Raise this error if `version` is above FORMAT_VERSION."""
        if version > FORMAT_VERSION:
            raise cls(
                f"{key} has format version {version}, but this Coldfold reads {FORMAT_VERSION}: upgrade it"
            )


def compute_checksum(data: Bytes, seed: int = 0) -> int:
    """Return the XXH3 of `data`. It detects accidental corruption; the agent's encryption detects forgery."""
    return xxhash.xxh3_64_intdigest(data, seed)


def make_corruption_error(key: str, cause: str) -> DamageError:
    """Return the error for a corrupt object. `cause` gives the actual and the expected value."""
    return DamageError(f"{key} is damaged: {cause}")


class StoredStruct(msgspec.Struct, omit_defaults=True):
    """A struct that is stored as one object. Decoding ignores unknown fields, so optional ones can be added.

    A subclass checks its consistency in `__post_init__`, by raising ValueError.
    """

    max_bytes: ClassVar[int] = 64 << 20
    compressed: ClassVar[bool] = False

    def encode(self, key: str) -> bytearray:
        """Return the stored bytes, which are valid only under `key`."""
        data = bytearray(_HEADER.size)
        msgspec.msgpack.Encoder().encode_into(self, data, _HEADER.size)
        if len(data) > self.max_bytes:
            raise ColdfoldError(f"{key} would take {len(data)} bytes; the limit is {self.max_bytes}")
        if self.compressed:
            data[_HEADER.size :] = zstandard.compress(data[_HEADER.size :], 1)
        _HEADER.pack_into(data, 0, _MAGIC, 0, FORMAT_VERSION)
        _HEADER.pack_into(data, 0, _MAGIC, _compute_object_checksum(key, data), FORMAT_VERSION)
        return data

    @classmethod
    def decode(cls, key: str, data: Bytes) -> Self:
        """Verify and decode the bytes stored under `key`. Raise DamageError or NewerFormatError."""
        if len(data) < _HEADER.size:
            raise make_corruption_error(key, f"it has {len(data)} bytes, expected at least {_HEADER.size}")
        magic, expected, version = _HEADER.unpack_from(data)
        if magic != _MAGIC:
            raise make_corruption_error(key, f"it starts with {magic!r}, expected {_MAGIC!r}")
        if (actual := _compute_object_checksum(key, data)) != expected:
            raise make_corruption_error(key, f"its checksum is {actual:016x}, expected {expected:016x}")
        NewerFormatError.check_version(key, version)
        body: Bytes = memoryview(data)[_HEADER.size :]
        try:
            if cls.compressed:
                if not 0 <= (size_bytes := zstandard.frame_content_size(body)) <= cls.max_bytes:
                    raise ValueError(f"it decompresses to {size_bytes} bytes, expected 0 to {cls.max_bytes}")
                body = zstandard.decompress(body)
            return msgspec.msgpack.decode(body, type=cls)
        except (ValueError, RecursionError, zstandard.ZstdError) as error:
            raise make_corruption_error(key, str(error)) from error

    def write(self, store: Store, key: str) -> None:
        """Create the object `key`."""
        store.create(key, self.encode(key))

    @classmethod
    def read(cls, store: Store, key: str) -> Self:
        """Read, verify and decode the object `key`."""
        return cls.decode(key, store.get(key, 0, cls.max_bytes))


def _compute_object_checksum(key: str, data: Bytes) -> int:
    return compute_checksum(
        memoryview(data)[_CHECKSUMMED_OFFSET:], seed=compute_checksum(key.encode(errors="surrogateescape"))
    )

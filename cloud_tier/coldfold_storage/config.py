"""The settings that `init` fixes, as readable JSON."""

from typing import Annotated, Literal

import msgspec

from coldfold_common.errors import UsageError
from coldfold_storage import layout
from coldfold_storage.envelope import (
    FORMAT_VERSION,
    NewerFormatError,
    compute_checksum,
    make_corruption_error,
)
from coldfold_storage.policy import Policy
from coldfold_storage.store.base import Bytes, Store
from coldfold_storage.timeouts import Timeouts

DEFAULT_PART_BLOCKS = 1 << 18
MAX_PART_BLOCKS = 1 << 19
MAX_CONFIG_BYTES = 1 << 20


class ChunkSizes(msgspec.Struct, frozen=True):
    """The parameters of content-defined chunking."""

    min_bytes: int = 24 << 10
    average_bytes: int = 32 << 10
    max_bytes: int = 128 << 10
    normalization: Literal[0, 1, 2, 3] = 2
    """FastCDC's level. Uniform block sizes compress equally well, and an edit invalidates fewer bytes."""


class Config(msgspec.Struct, frozen=True):
    """The repository's settings, which never change after `init`."""

    id: str
    policy: Policy
    chunking: ChunkSizes = ChunkSizes()
    part_blocks: Annotated[int, msgspec.Meta(ge=1, le=MAX_PART_BLOCKS)] = DEFAULT_PART_BLOCKS
    """The maximum number of blocks in one recipe part."""
    bucket_entries: Annotated[int, msgspec.Meta(ge=1)] = 1 << 20
    """The index doubles its buckets before one has more than about this many entries."""
    timeouts: Timeouts = msgspec.field(default=Timeouts(), name="margins")


class _Version(msgspec.Struct):
    format: int


class _ConfigFile(_Version):
    checksum: str
    config: msgspec.Raw


def _format_checksum(config_json: msgspec.Raw) -> str:
    return f"{compute_checksum(msgspec.json.format(config_json, indent=-1)):016x}"


def encode_config(config: Config) -> bytes:
    """Return the JSON document with the format version, a checksum and `config`."""
    body = msgspec.Raw(msgspec.json.encode(config))
    return msgspec.json.format(msgspec.json.encode(_ConfigFile(FORMAT_VERSION, _format_checksum(body), body)))


def decode_config(data: Bytes, key: str = layout.CONFIG) -> Config:
    """Verify and decode a config document. Raise DamageError or NewerFormatError."""
    try:
        NewerFormatError.check_version(key, msgspec.json.decode(data, type=_Version).format)
        file = msgspec.json.decode(data, type=_ConfigFile)
        if (checksum := _format_checksum(file.config)) != file.checksum:
            raise ValueError(f"its checksum is {checksum}, expected {file.checksum!r}")
        return msgspec.json.decode(file.config, type=Config)
    except (ValueError, RecursionError, UsageError) as error:
        raise make_corruption_error(key, str(error)) from error


def read_config(store: Store, key: str = layout.CONFIG) -> Config:
    """Read the config, or the copy at `key`."""
    return decode_config(store.get(key, 0, MAX_CONFIG_BYTES), key)

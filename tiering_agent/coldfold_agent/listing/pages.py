"""The layout of a listing: parts of sealed pages. The last part ends with the sealed index and its size."""

import struct

import msgspec
from msgspec import Struct

from coldfold_agent.listing.entries import Position

MAX_PAGE_BYTES = 64 << 20
MAX_INDEX_BYTES = 256 << 20
INDEX_SIZE = struct.Struct("<I")


class Page(Struct, array_like=True, frozen=True):
    """The byte range of a sealed page in a part, and the entries that it covers."""

    part: Position
    start: Position
    size_bytes: Position
    first_path: bytes = b""
    last_path: bytes = b""
    first_block: Position = 0


class ListingIndex(Struct):
    """A listing's page table and totals."""

    pages: list[Page] = []
    omission_pages: list[Page] = []
    block_count: int = msgspec.field(default=0, name="blocks")
    file_count: int = msgspec.field(default=0, name="files")
    """Regular files."""
    size_bytes: int = 0
    sources: list[bytes] = []
    """The paths that the user named."""
    users: dict[int, bytes] = {}
    groups: dict[int, bytes] = {}
    mount_points: list[bytes] | None = None
    """Those below the sources that held files. None in listings of 0.1.0."""


def make_page_context(system: str, snapshot: str, part: int, start: int) -> bytes:
    """Return the key derivation context that binds a page to its snapshot and position."""
    return f"{system}/{snapshot}/{part}/{start}".encode()


def make_index_context(system: str, snapshot: str) -> bytes:
    """Return the key derivation context that binds an index to its snapshot."""
    return f"{system}/{snapshot}/index".encode()

"""The rows of a listing, and their sort order and display form."""

import os
import stat
from collections.abc import Iterator
from typing import Annotated, Literal

from blake3 import blake3
from msgspec import Meta, Struct

from coldfold_storage.store.base import Bytes

SEGMENT_BLOCKS = 4096
"""The maximum number of blocks and holes in one entry."""

_Count = Annotated[int, Meta(ge=0)]
Position = Annotated[int, Meta(ge=0, le=1 << 62)]
Origin = Literal["found", "named", "stream"]
_FILE_TYPES = {
    stat.S_IFREG: "a file",
    stat.S_IFDIR: "a directory",
    stat.S_IFLNK: "a symbolic link",
    stat.S_IFIFO: "a FIFO",
    stat.S_IFSOCK: "a socket",
    stat.S_IFCHR: "a character device",
    stat.S_IFBLK: "a block device",
}


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """One path, or one segment of a large file. A file's segments are adjacent and repeat its metadata."""

    path: bytes
    """From the root, without the leading slash. A reader must not trust it to be free of `..`."""
    mode: Annotated[int, Meta(ge=0, le=0xFFFF)]
    """All of `st_mode`. A stream, and a block device that was named as a source, are regular files."""
    uid: _Count
    gid: _Count
    mtime_seconds: int
    mtime_nanoseconds: Annotated[int, Meta(ge=0, lt=10**9)]
    first_block: Position = 0
    """How many blocks of the recipe come before this entry's."""
    size_bytes: _Count = 0
    """Of the whole file."""
    lengths: tuple[int, ...] = ()
    """In file order: a block's length, or minus the length of a run of zeros, which has no block."""
    digest: bytes = b""
    """The `compute_digest` of this entry's fingerprints."""
    offset: _Count = 0
    """Where this segment starts in the file. Each name has exactly one entry with 0."""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()
    """Names and values. ACLs are among them."""
    target: bytes = b""
    """Of a symbolic link."""
    hard_link: bytes = b""
    """The first path of the same inode, if this is a later one. The entry is complete without it."""
    sparse: bool = False
    """The file had less space allocated than its size."""
    device: _Count = 0
    origin: Origin = "found"
    """A source that was named is read through a symbolic link; a stream cannot be read again."""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def mtime_ns(self) -> int:
        return self.mtime_seconds * 10**9 + self.mtime_nanoseconds

    @property
    def block_count(self) -> int:
        return sum(length > 0 for length in self.lengths)

    @property
    def end_offset(self) -> int:
        """Equal to `size_bytes` in a file's last segment."""
        return self.offset + sum(map(abs, self.lengths))

    def iter_blocks(self) -> Iterator[tuple[int, int]]:
        """Yield the file offset and the length of each block, starting with `first_block`."""
        offset = self.offset
        for length in self.lengths:
            if length > 0:
                yield offset, length
            offset += abs(length)


class Omission(Struct, array_like=True, frozen=True):
    """A path that a backup could not save."""

    path: bytes
    reason: str


def compute_digest(fingerprints: Bytes) -> bytes:
    """Hash concatenated fingerprints, which binds an entry to the blocks that the recipe must have."""
    return blake3(fingerprints).digest(16) if len(fingerprints) else b""


def make_path_sort_key(path: bytes) -> bytes:
    """Return the listing's sort key: depth first, with a directory before its children."""
    return path.replace(b"/", b"\0")


def format_path(path: bytes) -> str:
    """Return a listing path as an absolute path."""
    return "/" + os.fsdecode(path)


def format_file_type(mode: int) -> str:
    """Return the file type of `mode` with its article, for messages."""
    return _FILE_TYPES.get(stat.S_IFMT(mode), "of an unknown type")


class OmissionRow(Struct):
    """An omission as a report shows it."""

    path: str
    reason: str

"""Collections that grow with the snapshot and spill to temporary files."""

import os
import sqlite3
import struct
from collections.abc import Iterator
from tempfile import SpooledTemporaryFile

import zstandard
from msgspec import msgpack

_CHUNK_WEIGHT = 16_384
_ROW_WEIGHT = 16
_MEMORY_BYTES = 8 << 20


def open_scratch_database(schema: str, cache_bytes: int = 4 << 20) -> sqlite3.Connection:
    """Open an unnamed SQLite database, which spills to a deleted file beyond `cache_bytes`."""
    database = sqlite3.connect("", isolation_level=None)
    database.executescript(
        f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{cache_bytes >> 10}; {schema}; BEGIN"
    )
    return database


class ScratchList[Row]:
    """An append-only list that can be iterated in both directions, stored in compressed chunks."""

    def __init__(self, chunk_type: type[list[Row]]) -> None:
        self._chunk_type = chunk_type
        self._file = SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115
        self.close = self._file.close
        self._chunks: list[tuple[int, int]] = []
        self._rows: list[Row] = []
        self._weight = 0

    def append(self, row: Row, extra_weight: int = 0) -> None:
        """Add `row`. `extra_weight` estimates its variable size, as a count of integers."""
        self._rows.append(row)
        self._weight += _ROW_WEIGHT + extra_weight
        if self._weight >= _CHUNK_WEIGHT:
            compressed = zstandard.compress(msgpack.encode(self._rows), 1)
            self._chunks.append((self._file.seek(0, os.SEEK_END), self._file.write(compressed)))
            self._rows, self._weight = [], 0

    def __iter__(self) -> Iterator[Row]:
        for chunk in self._chunks:
            yield from self._read_chunk(*chunk)
        yield from self._rows

    def __reversed__(self) -> Iterator[Row]:
        yield from reversed(self._rows)
        for chunk in reversed(self._chunks):
            yield from reversed(self._read_chunk(*chunk))

    def _read_chunk(self, start: int, size_bytes: int) -> list[Row]:
        self._file.seek(start)
        return msgpack.decode(zstandard.decompress(self._file.read(size_bytes)), type=self._chunk_type)


class InodeSet:
    """Detects two names that resolve to one inode, as on a target that ignores case or Unicode form."""

    def __init__(self) -> None:
        self._database = open_scratch_database("CREATE TABLE inodes (id PRIMARY KEY) WITHOUT ROWID")
        self.close = self._database.close

    def add_if_new(self, stat_result: os.stat_result) -> bool:
        """Add an inode, and return False if it was already in the set."""
        inode = struct.pack(">QQ", stat_result.st_dev, stat_result.st_ino)
        return self._database.execute("INSERT OR IGNORE INTO inodes VALUES (?)", (inode,)).rowcount == 1


class LinkSources:
    """For a file whose first name is not restored, the path that its other hard links are made from."""

    def __init__(self) -> None:
        self._database = open_scratch_database("CREATE TABLE links (first PRIMARY KEY, source)")
        self.close = self._database.close

    def choose_source(self, first_path: bytes, candidate: bytes) -> bytes:
        """Return the earliest `candidate` that was given for `first_path`."""
        self._database.execute("INSERT OR IGNORE INTO links VALUES (?, ?)", (first_path, candidate))
        cursor = self._database.execute("SELECT source FROM links WHERE first = ?", (first_path,))
        return bytes(cursor.fetchone()[0])

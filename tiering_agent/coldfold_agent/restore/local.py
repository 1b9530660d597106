"""Indexes and reads the blocks of local files: those under --reuse, at the target, or already restored."""

import os
import stat
from collections import deque
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import numpy as np

from coldfold_agent.chunking import Block, Chunker, read_fully
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.paths import Descriptor, open_source
from coldfold_agent.progress import Progress
from coldfold_agent.restore.scratch import open_scratch_database
from coldfold_agent.restore.target import make_partial_path
from coldfold_common.errors import DamageError
from coldfold_storage.arrays import Fingerprints

_CACHE_BYTES = 24 << 20
_ROWS_PER_INSERT = 4096

# Rows are passed as one JSON text, because sqlite3 releases the interpreter lock at every row.
_SCHEMA = """
    CREATE TABLE blocks (prefix INTEGER PRIMARY KEY, file, position);
    CREATE TABLE files (id INTEGER PRIMARY KEY, path)"""
_INSERT_FILES = "INSERT INTO files SELECT ? + key, value FROM json_each(?)"
_INSERT_BLOCKS = """
    REPLACE INTO blocks
    SELECT json_extract(value, '$[0]'), ? + json_extract(value, '$[1]'), json_extract(value, '$[2]')
    FROM json_each(?)"""
_SELECT_BLOCKS = """
    SELECT json_group_array(json_array(query.key, files.path, position)) FROM json_each(?) AS query
    CROSS JOIN blocks ON prefix = query.value CROSS JOIN files ON files.id = file"""


class LocalBlocks:
    """Maps the first 8 bytes of a fingerprint to its newest location. LocalReader verifies each match."""

    def __init__(self, keys: UnlockedKeys, progress: Progress) -> None:
        self._chunker, self._progress = Chunker.from_keys(keys), progress
        self._database = open_scratch_database(_SCHEMA, _CACHE_BYTES)
        self.close = self._database.close
        self._file_count = 0
        self._paths: list[bytes] = []
        self._rows: list[tuple[int, int, int]] = []
        """Not yet inserted: a prefix, an index into `_paths` and an offset."""

    def add_blocks(
        self, paths: list[bytes], fingerprints: Fingerprints, path_indexes: list[int], offsets: list[int]
    ) -> None:
        """Index blocks whose fingerprints are known."""
        self._flush_rows()
        self._paths += paths
        self._rows += zip(_get_prefixes(fingerprints), path_indexes, offsets, strict=True)
        self._flush_rows()

    def add_file(self, path: bytes, descriptor: int, size_bytes: int) -> Iterator[Block]:
        """Chunk a file as a backup would, and yield its blocks while indexing them."""
        for window in self._chunker.chunk_file_of_any_size(descriptor, size_bytes):
            blocks = [block for block in window if block.fingerprint]
            path_index = len(self._paths)
            self._paths.append(path)
            self._rows += [
                (int.from_bytes(block.fingerprint[:8], "little", signed=True), path_index, block.offset)
                for block in blocks
            ]
            if len(self._rows) + path_index >= _ROWS_PER_INSERT:
                self._flush_rows()
            self._progress.advance(sum(block.length for block in blocks))
            yield from blocks

    def add_tree(self, root: bytes) -> None:
        """Index the files below `root`. Unreadable ones are skipped, so their blocks are downloaded."""
        for path in _iter_files(os.path.realpath(root)):
            with suppress(OSError), Descriptor(open_source(path, False)) as descriptor:
                deque(self.add_file(path, descriptor, os.lseek(descriptor, 0, os.SEEK_END)), maxlen=0)

    def find_blocks(self, fingerprints: Fingerprints) -> list[tuple[int, bytes, int]]:
        """Return the index in `fingerprints`, the path and the offset of each indexed block."""
        self._flush_rows()
        if not self._file_count:
            return []
        (rows,) = self._database.execute(_SELECT_BLOCKS, (_to_json(_get_prefixes(fingerprints)),)).fetchone()
        return msgspec.json.decode(rows, type=list[tuple[int, bytes, int]])

    def _flush_rows(self) -> None:
        if self._rows:
            self._database.execute(_INSERT_FILES, (self._file_count, _to_json(self._paths)))
            self._database.execute(_INSERT_BLOCKS, (self._file_count, _to_json(self._rows)))
            self._file_count += len(self._paths)
        self._paths, self._rows = [], []


class LocalReader:
    """Reads blocks from local files, keeping the last file open."""

    def __init__(self, keys: UnlockedKeys) -> None:
        self._keys = keys
        self._path = b""
        self._descriptors: list[int] = []

    def read_block(self, path: bytes, start: int, end: int, fingerprint: bytes) -> bytes:
        """Return a range of `path` or of its partial file. Raise DamageError unless it has `fingerprint`."""
        if path != self._path:
            self.close()
            self._path = path
            # In this order, a file that is renamed concurrently is found under one of its names.
            for name in (make_partial_path(path), path):
                with suppress(OSError):
                    self._descriptors.append(open_source(name, False))
        for descriptor in self._descriptors:
            with suppress(OSError):
                block = read_fully(descriptor, end - start, start)
                if self._keys.compute_fingerprint(block) == fingerprint:
                    return block
        raise DamageError(f"{os.fsdecode(path)} changed while its blocks were being reused")

    def close(self) -> None:
        while self._descriptors:
            os.close(self._descriptors.pop())


def _get_prefixes(fingerprints: Fingerprints) -> list[int]:
    prefixes: list[int] = np.frombuffer(fingerprints, "<i8")[::4].tolist()
    return prefixes


def _to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _iter_files(root: bytes) -> Iterator[bytes]:
    mode = os.stat(root).st_mode
    if stat.S_ISREG(mode) or stat.S_ISBLK(mode):
        yield root
    directories = [root]
    while directories:
        with suppress(OSError), os.scandir(directories.pop()) as children:
            for child in children:
                if child.is_dir(follow_symlinks=False):
                    directories.append(child.path)
                elif child.is_file(follow_symlinks=False):
                    yield child.path

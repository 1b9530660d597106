"""Stores sealed blocks on the local disk until their upload, indexed by fingerprint."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from pathlib import Path

from coldfold_agent.chunking import MAX_BLOCK_BYTES
from coldfold_common.errors import ColdfoldError
from coldfold_storage.store.atomic_files import sync_directory

_CORRUPTION_CODES = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG
_PAGE_BYTES = 16384
_INSERT = """INSERT INTO blocks VALUES (?, ?, ?) ON CONFLICT (fingerprint)
    DO UPDATE SET priority = excluded.priority WHERE priority < excluded.priority"""
_EVICT = """DELETE FROM blocks
    WHERE rowid = (SELECT rowid FROM blocks WHERE priority < ? ORDER BY priority LIMIT 1)"""

SpoolRow = tuple[bytes, int, bytes]
"""A fingerprint, a non-negative priority and the sealed block."""


class Spool:
    """A SQLite database that one submit writes and uploads then read. Thread-safe."""

    def __init__(self, path: Path, *, new: bool = False) -> None:
        self._path = path
        self._lock = threading.Lock()
        with self._lock_database():
            uri = f"{path.absolute().as_uri()}?{'mode=rwc' if new else 'mode=ro&immutable=1'}"
            self._database = sqlite3.connect(uri, uri=True, check_same_thread=False)
            if new:
                # No journal: a spool whose submit did not end is of no use anyway.
                self._database.executescript(
                    f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = OFF;"
                    "PRAGMA cache_size = -32768; PRAGMA secure_delete = OFF;"
                    "CREATE TABLE blocks (fingerprint BLOB PRIMARY KEY, priority INTEGER, stored BLOB);"
                    "CREATE INDEX eviction_order ON blocks (priority)"
                )
            else:
                # Otherwise a corrupt length could make SQLite allocate the size of the file.
                self._database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 2 * MAX_BLOCK_BYTES)

    def __contains__(self, fingerprint: bytes) -> bool:
        with self._lock_database():
            cursor = self._database.execute("SELECT 1 FROM blocks WHERE fingerprint = ?", (fingerprint,))
            return cursor.fetchone() is not None

    def add(self, blocks: Iterable[tuple[bytes, bytes]]) -> None:
        """Add (fingerprint, sealed block) pairs with priority 0."""
        with self._lock_database():
            self._database.executemany(_INSERT, ((fingerprint, 0, stored) for fingerprint, stored in blocks))

    def add_within(self, rows: list[SpoolRow], budget_bytes: int) -> int:
        """Add `rows`, evicting rows of lower priority to stay within `budget_bytes`.

        Return the highest priority among the rows that did not fit, or -1.
        """
        with self._lock_database():
            if self._get_used_bytes() + _estimate_bytes(rows) <= budget_bytes:
                self._database.executemany(_INSERT, rows)
                return -1
            for row in sorted(rows, key=itemgetter(1), reverse=True):
                while self._get_used_bytes() + _estimate_bytes([row]) > budget_bytes:
                    if not self._database.execute(_EVICT, (row[1],)).rowcount:
                        return row[1]
                self._database.execute(_INSERT, row)
        return -1

    def sync(self) -> None:
        """Commit, and make the file and its parent directories durable."""
        with self._lock_database():
            self._database.commit()
        for directory in self._path.parents[:4]:
            sync_directory(str(directory))

    def get(self, fingerprint: bytes) -> bytes | None:
        """Return the sealed block, unverified; None if it is absent or the spool is corrupt."""
        query = "SELECT CAST(stored AS BLOB) FROM blocks WHERE fingerprint = ?"
        with self._lock_database():
            try:
                row = self._database.execute(query, (fingerprint,)).fetchone()
                return row[0] if row else None
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode & 0xFF not in _CORRUPTION_CODES:
                    raise
            except UnicodeDecodeError:
                pass  # SQLite's error message quotes the damaged schema, and Python fails to decode it.
        return None

    def close(self) -> None:
        """Close the database without committing."""
        with self._lock:
            self._database.close()

    def _get_used_bytes(self) -> int:
        page_count, free_page_count = (
            int(self._database.execute(f"PRAGMA {name}").fetchone()[0])
            for name in ("page_count", "freelist_count")
        )
        return (page_count - free_page_count) * _PAGE_BYTES

    @contextmanager
    def _lock_database(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise ColdfoldError(
                f"cannot use the spool {self._path}: {error}; free space there, or set COLDFOLD_STATE_DIR"
            ) from error


def _estimate_bytes(rows: list[SpoolRow]) -> int:
    """Estimate the space for `rows` from above: pages may be half empty, and both indexes grow."""
    return sum(len(stored) + min(len(stored), _PAGE_BYTES) + 256 for _, _, stored in rows)

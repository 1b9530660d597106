"""Spools the blocks that the repository may lack, so that the upload does not depend on the source."""

import shutil
import stat
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import batched, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from coldfold_agent.agent import Agent
from coldfold_agent.blocks import seal_blocks
from coldfold_agent.chunking import Block
from coldfold_agent.spool import Spool
from coldfold_agent.submit.cache import FileCache
from coldfold_agent.submit.contents import ScanItem
from coldfold_common.errors import ColdfoldError
from coldfold_storage.store.base import Bytes

MAX_AGE_NS = 30 * 24 * 3600 * 10**9
"""`BudgetedStaging` skips a file whose ctime is older than this."""
_MAX_PRIORITY = (1 << 63) - 1

type StagedFile = tuple[ScanItem, list[Block]]


class Staging:
    """Spools every new block, or raises. Thread-safe.

    `ready_cache` is the cache of a ready snapshot, whose blocks need no spooling.
    """

    def __init__(self, agent: Agent, spool_path: Path, ready_cache: Path | None) -> None:
        self._agent, self._spool_path, self._ready_cache = agent, spool_path, ready_cache
        self._lock = threading.Lock()
        self._spool_and_prefixes: tuple[Spool, NDArray[np.uint64]] | None = None

    def should_stage(self, item: ScanItem) -> bool:
        """Return True if the blocks of `item` are to be passed to `add`."""
        return True

    def add(self, files: list[StagedFile]) -> None:
        """Spool the blocks of `files` that neither the ready snapshot nor the spool has."""
        data: dict[bytes, Bytes] = {
            block.fingerprint: block.data for _, blocks in files for block in blocks if block.fingerprint
        }
        if data:
            spool, stored_prefixes = self._open()
            fingerprints = [key for key in _exclude_stored(data, stored_prefixes) if key not in spool]
            spool.add(self._seal(fingerprints, data))

    def finish(self) -> None:
        """Make the spool durable."""
        if self._spool_and_prefixes:
            self._spool_and_prefixes[0].sync()

    def close(self) -> None:
        """Close the spool, if it was created."""
        if self._spool_and_prefixes:
            self._spool_and_prefixes[0].close()

    def _open(self) -> tuple[Spool, NDArray[np.uint64]]:
        """Create the spool at first use, so that a submit without new blocks pays nothing."""
        with self._lock:
            if not self._spool_and_prefixes:
                prefixes = _load_sorted_prefixes(self._ready_cache, self._spool_path.parent)
                self._spool_and_prefixes = Spool(self._spool_path, new=True), prefixes
            return self._spool_and_prefixes

    def _seal(self, fingerprints: list[bytes], data: dict[bytes, Bytes]) -> Iterator[tuple[bytes, bytes]]:
        sealed = seal_blocks(self._agent.keys, fingerprints, [data[key] for key in fingerprints])
        return zip(fingerprints, sealed, strict=True)


class BudgetedStaging(Staging):
    """Spools the new blocks of recently changed files in at most half of the free space, and never raises.

    When the budget is used up, a block evicts blocks of files with an older mtime. `priority_paths` and block
    devices rank above all others.
    """

    def __init__(
        self,
        agent: Agent,
        spool_path: Path,
        ready_cache: Path | None,
        start_ns: int,
        priority_paths: Collection[bytes],
    ) -> None:
        super().__init__(agent, spool_path, ready_cache)
        self._start_ns, self._priority_paths = start_ns, priority_paths
        self._write_lock = threading.Lock()
        self._max_rejected_priority = -1
        """The highest priority for which the budget was insufficient."""
        self._is_discarded = False

    def should_stage(self, item: ScanItem) -> bool:
        return self._get_priority(item) > self._max_rejected_priority

    def add(self, files: list[StagedFile]) -> None:
        data: dict[bytes, Bytes] = {}
        priorities: dict[bytes, int] = {}
        for item, blocks in files:
            if (priority := self._get_priority(item)) > self._max_rejected_priority:
                for _, _, fingerprint, content in blocks:
                    if fingerprint and priority > priorities.get(fingerprint, -1):
                        data[fingerprint], priorities[fingerprint] = content, priority
        if not data:
            return
        try:
            spool, stored_prefixes = self._open()
            sealed = self._seal(_exclude_stored(data, stored_prefixes), data)
            rows = [(fingerprint, priorities[fingerprint], block) for fingerprint, block in sealed]
            with self._write_lock:
                if not self._is_discarded:
                    rejected_priority = spool.add_within(rows, self._get_budget_bytes())
                    self._max_rejected_priority = max(self._max_rejected_priority, rejected_priority)
        except (ColdfoldError, OSError) as error:
            self._discard_spool(error)

    def finish(self) -> None:
        if not self._is_discarded:
            try:
                super().finish()
            except (ColdfoldError, OSError) as error:
                self._discard_spool(error)

    def _get_priority(self, item: ScanItem) -> int:
        """Return the mtime of `item` in nanoseconds, or -1 if it is not to be staged."""
        stat_result = item.stat_result
        if stat.S_ISBLK(stat_result.st_mode) or item.path in self._priority_paths:
            return _MAX_PRIORITY
        if stat_result.st_ctime_ns < self._start_ns - MAX_AGE_NS:
            return -1
        return max(0, min(stat_result.st_mtime_ns, stat_result.st_ctime_ns))

    def _get_budget_bytes(self) -> int:
        """Return the spool's size limit from the current free space, which other programs use too."""
        spool_bytes = self._spool_path.stat().st_size
        return max(spool_bytes, (shutil.disk_usage(self._spool_path).free + spool_bytes) // 2)

    def _discard_spool(self, error: Exception) -> None:
        """Stop staging and free the space. The spool has no journal, so a failed write leaves it corrupt."""
        with self._write_lock:
            if not self._is_discarded:
                self._agent.progress.warn(f"warning: continuing without staging: {error}")
            self._is_discarded, self._max_rejected_priority = True, _MAX_PRIORITY
            self.close()
            with suppress(OSError):
                self._spool_path.unlink()


def _exclude_stored(fingerprints: Collection[bytes], stored_prefixes: NDArray[np.uint64]) -> list[bytes]:
    if not len(stored_prefixes):
        return list(fingerprints)
    prefixes = _get_prefixes(b"".join(fingerprints))
    is_new = stored_prefixes.take(stored_prefixes.searchsorted(prefixes), mode="clip") != prefixes
    return list(compress(fingerprints, is_new.tolist()))


def _get_prefixes(fingerprints: bytes) -> NDArray[np.uint64]:
    """Return the first 64 bits of each fingerprint. A collision only leaves a block unspooled."""
    return np.frombuffer(fingerprints, np.uint64)[::4]


def _load_sorted_prefixes(cache_path: Path | None, spill_directory: Path) -> NDArray[np.uint64]:
    """Return the cache's fingerprint prefixes, backed by a file: a 10 TB source has 1.6 GB of them."""
    with ExitStack() as stack:
        file = stack.enter_context(tempfile.TemporaryFile(dir=spill_directory))
        for rows in batched(FileCache(cache_path, stack).iter_rows(), 256, strict=False):
            file.write(_get_prefixes(b"".join([row.segment.fingerprints for row in rows])).tobytes())
        if not file.tell():
            return np.empty(0, np.uint64)
        file.flush()
        prefixes = np.asarray(np.memmap(file, np.uint64, "r+"))
    prefixes.sort()
    return prefixes

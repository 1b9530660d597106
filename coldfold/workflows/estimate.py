"""Measures deduplication, compression and change in local data, and builds a scenario. Stores nothing."""

import os
import stat
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import batched, pairwise
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from coldfold.workflows.init import create_temporary_repository
from coldfold_agent.agent import Agent
from coldfold_agent.chunking import WINDOW_BYTES, Block, Chunker
from coldfold_agent.listing.entries import Omission, format_path
from coldfold_agent.paths import open_with_readahead
from coldfold_agent.progress import Progress
from coldfold_agent.sealing import compute_sealed_size
from coldfold_agent.submit.contents import ScanItem
from coldfold_agent.submit.excludes import Excludes
from coldfold_agent.submit.scan import Scanner, make_omission
from coldfold_agent.submit.sources import Sources
from coldfold_common.errors import UsageError
from coldfold_simulator.scenario import MAX_SOURCES, CostScenario, SourceSpec
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.memory import MemoryStore

MAX_SAMPLED_BLOCKS = 200_000
MAX_COMPRESSED_BLOCKS = 2_000
_KEY_SPACE = 1 << 64


class SampledBlock(NamedTuple):
    """A block in a `FingerprintSample`."""

    length: int
    predecessor: int
    """The key of the preceding block at this block's first occurrence."""


class FingerprintSample:
    """A path's distinct blocks whose fingerprint prefix is below `limit`, which halves on overflow.

    Selection depends only on the fingerprint, so samples of different paths are comparable.
    """

    def __init__(self, max_blocks: int) -> None:
        self.limit = _KEY_SPACE
        self.blocks: dict[int, SampledBlock] = {}
        self._max_blocks = max_blocks
        self._previous = 0
        # Compressing is ten times slower than hashing, so far fewer blocks are compressed.
        self._compressed_limit = _KEY_SPACE
        self._compressed: dict[int, tuple[int, int]] = {}

    def add_block(self, block: Block) -> None:
        """Sample `block` if its key is below the limit."""
        key = int.from_bytes(block.fingerprint[:8])
        if key < self.limit and key not in self.blocks:
            self.blocks[key] = SampledBlock(block.length, self._previous)
            if key < self._compressed_limit:
                self._compressed[key] = block.length, compute_sealed_size(block.data)
            if len(self._compressed) > MAX_COMPRESSED_BLOCKS:
                self._compressed_limit //= 2
                limit = self._compressed_limit
                self._compressed = {key: sizes for key, sizes in self._compressed.items() if key < limit}
            if len(self.blocks) > self._max_blocks:
                self.lower_limit(self.limit // 2)
        self._previous = key

    def lower_limit(self, limit: int) -> None:
        """Drop the blocks whose key is at or above `limit`."""
        self.limit = limit
        self.blocks = {key: block for key, block in self.blocks.items() if key < limit}

    @property
    def divisor(self) -> int:
        return _KEY_SPACE // self.limit

    @property
    def compression(self) -> float:
        lengths, sealed_sizes = zip((0, 0), *self._compressed.values(), strict=True)
        return float(sum(lengths) / sum(sealed_sizes)) if self._compressed else 1.0

    def estimate_bytes(self, keys: Iterable[int] | None = None) -> int:
        """Estimate the total size of the blocks that the sampled `keys` (default: all) represent."""
        return self.divisor * sum(self.blocks[key].length for key in (self.blocks if keys is None else keys))


_SCAN_BATCH_SIZE = 256


class PathScan(Struct):
    """The sample and the totals of one path."""

    path: str
    sample: FingerprintSample
    file_count: int = 0
    size_bytes: int = 0
    omissions: list[Omission] = []


def _scan_paths(
    runtime: Runtime, paths: Sequence[Path], excludes: Excludes, max_blocks: int, progress: Progress
) -> list[PathScan]:
    """Sample each path with the agent's scanner and chunker. All samples end with the same hash limit."""
    sources = [Sources([path]) for path in paths]
    keys = create_temporary_repository(os.devnull, runtime, MemoryStore(runtime))
    agent = Agent(keys.repository, keys, "estimate", Path(os.devnull), progress)
    chunker = Chunker.from_keys(keys)
    scans: list[PathScan] = []
    for path, source in zip(paths, sources, strict=True):
        progress.begin_step(f"Reading {len(scans) + 1} of {len(paths)}")
        scans.append(path_scan := PathScan(str(path), FingerprintSample(max_blocks)))
        scanner = Scanner(agent, source, excludes, one_file_system=False)
        for items in batched(scanner, _SCAN_BATCH_SIZE, strict=False):
            path_scan.omissions += [item for item in items if isinstance(item, Omission)]
            files = [item for item in items if isinstance(item, ScanItem) and item.segment is None]
            _sample_files(chunker, files, path_scan, progress)
    limit = min(path_scan.sample.limit for path_scan in scans)
    for path_scan in scans:
        path_scan.sample.lower_limit(limit)
    return scans


def _sample_files(chunker: Chunker, files: list[ScanItem], path_scan: PathScan, progress: Progress) -> None:
    spans = [(item.path, item.origin == "named", 0, WINDOW_BYTES) for item in files]
    with closing(open_with_readahead(spans)) as opened_files:
        for item, get_descriptor in zip(files, opened_files, strict=True):
            try:
                descriptor = get_descriptor()
                is_device = stat.S_ISBLK(item.stat_result.st_mode)
                size_bytes = os.lseek(descriptor, 0, os.SEEK_END) if is_device else item.stat_result.st_size
                for blocks in chunker.chunk_file_of_any_size(descriptor, size_bytes):
                    for block in blocks:
                        if block.fingerprint:
                            path_scan.sample.add_block(block)
                    path_scan.size_bytes += (length := sum(block.length for block in blocks))
                    progress.advance(length)
                path_scan.file_count += 1
            except OSError as error:
                path_scan.omissions.append(make_omission(item.path, error))
    progress.advance(0, len(files))


SKEW_FACTOR = 2.0
"""Changes are skewed if newly written blocks are this many times more likely to change again."""


class PathMeasurement(Struct):
    """The measured sizes of one path."""

    path: str
    file_count: int = field(name="files")
    size_bytes: int
    distinct_bytes: int
    new_bytes: int
    """The size of the distinct blocks that no earlier path contains."""
    compression: float


class Estimate(Struct):
    """The result of `coldfold estimate`."""

    paths: list[PathMeasurement]
    stored_bytes: int
    """The predicted size of all paths in the bucket."""
    dedup_ratio: float
    compression: float
    sampling_divisor: int = field(name="sampled_one_in")
    scenario: CostScenario
    omitted: list[str]


def estimate_storage(
    runtime: Runtime,
    paths: Sequence[Path],
    interval_days: int | None,
    excludes: Sequence[str],
    progress: Progress,
    max_blocks: int = MAX_SAMPLED_BLOCKS,
) -> Estimate:
    """Measure `paths` as systems or, with `interval_days`, as generations of one source, oldest first."""
    if len(paths) > MAX_SOURCES:
        raise UsageError(f"there are {len(paths)} paths; the limit is {MAX_SOURCES}")
    if interval_days and len(paths) < 2:
        raise UsageError(f"--generations needs at least two paths, oldest first, but got {len(paths)}")
    scans = _scan_paths(runtime, paths, Excludes(excludes), max_blocks // len(paths), progress)
    block_lengths: dict[int, int] = {}
    rows = []
    for path_scan in scans:
        sample = path_scan.sample
        rows.append(
            PathMeasurement(
                path=path_scan.path,
                file_count=path_scan.file_count,
                size_bytes=path_scan.size_bytes,
                distinct_bytes=sample.estimate_bytes(),
                new_bytes=sample.estimate_bytes(sample.blocks.keys() - block_lengths.keys()),
                compression=round(sample.compression, 3),
            )
        )
        block_lengths |= {key: block.length for key, block in sample.blocks.items()}
    if not block_lengths:
        raise UsageError(f"no data could be read from {', '.join(map(str, paths))}")
    distinct_bytes = sum(row.new_bytes for row in rows)
    stored_bytes = sum(row.new_bytes / row.compression for row in rows)
    scenario = _model_generations(scans, interval_days) if interval_days else _model_systems(scans)
    block_size = f"{sum(block_lengths.values()) // len(block_lengths)}B"
    return Estimate(
        paths=rows,
        stored_bytes=round(stored_bytes),
        dedup_ratio=round(sum(row.size_bytes for row in rows) / distinct_bytes, 3),
        compression=round(distinct_bytes / stored_bytes, 3),
        sampling_divisor=scans[0].sample.divisor,
        scenario=replace(scenario, name="Measured by coldfold estimate", block_size=block_size),
        omitted=[f"{format_path(entry.path)}: {entry.reason}" for scan in scans for entry in scan.omissions],
    )


def _make_source(path_scan: PathScan) -> SourceSpec:
    return SourceSpec(
        name=path_scan.path.encode(errors="replace").decode(),
        size=f"{max(path_scan.sample.estimate_bytes(), 1)}B",
        file_count=path_scan.file_count,
        compression=max(round(path_scan.sample.compression, 3), 0.1),
    )


def _compute_percent(part: float, total: float) -> float:
    return round(min(100 * part / total, 100.0), 4) if total else 0.0


def _model_systems(scans: list[PathScan]) -> CostScenario:
    path_counts = Counter(key for path_scan in scans for key in path_scan.sample.blocks)
    sources: list[SourceSpec] = []
    shared: dict[int, int] = {}
    for path_scan in scans:
        sample = path_scan.sample
        shared_blocks = {key: block.length for key, block in sample.blocks.items() if path_counts[key] > 1}
        percent = _compute_percent(sample.estimate_bytes(shared_blocks), sample.estimate_bytes())
        sources.append(replace(_make_source(path_scan), shared_percent=percent))
        shared |= shared_blocks
    shared_bytes = sum(shared.values()) * scans[0].sample.divisor
    return CostScenario(sources=tuple(sources), shared_size=f"{shared_bytes}B" if shared else None)


def _model_generations(scans: list[PathScan], interval_days: int) -> CostScenario:
    samples = [path_scan.sample for path_scan in scans]
    pairs = list(pairwise(samples))
    new_keys = [new.blocks.keys() - old.blocks.keys() for old, new in pairs]
    new_bytes = sum(new.estimate_bytes(keys) for (_, new), keys in zip(pairs, new_keys, strict=True))
    removed_bytes = sum(old.estimate_bytes(old.blocks.keys() - new.blocks.keys()) for old, new in pairs)
    old_bytes = max(sum(old.estimate_bytes() for old, _ in pairs), 1)
    replaced_ratio = min(new_bytes, removed_bytes) / old_bytes
    rewritten_count = sum(
        len(keys - new.blocks.keys()) for keys, new in zip(new_keys, samples[2:], strict=False)
    )
    source = replace(
        _make_source(scans[-1]),
        daily_change_percent=_compute_percent(1 - (1 - replaced_ratio) ** (1 / interval_days), 1),
        daily_growth_percent=_compute_percent(
            max(new_bytes - removed_bytes, 0) / len(pairs) / interval_days, samples[-1].estimate_bytes()
        ),
        max_run_blocks=_estimate_max_run(pairs, sum(map(len, new_keys))),
        skewed=rewritten_count > SKEW_FACTOR * replaced_ratio * sum(map(len, new_keys[:-1])),
        backup_every=f"{interval_days}d",
    )
    return CostScenario(sources=(source,))


def _estimate_max_run(pairs: list[tuple[FingerprintSample, FingerprintSample]], new_block_count: int) -> int:
    """Estimate the maximum run length. A run of new blocks ends at an old block with a new predecessor."""
    run_count = sum(
        block.predecessor != old.blocks[key].predecessor
        for old, new in pairs
        for key, block in new.blocks.items()
        if key in old.blocks
    )
    return min(max(round(2 * new_block_count / max(run_count, 1)) - 1, 1), 1 << 20)

"""Submits a snapshot: writes its recipe and listing, then its manifest."""

import os
import shutil
import stat
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import xxhash

from coldfold_agent import state_directory
from coldfold_agent.agent import Agent
from coldfold_agent.listing.entries import Omission, format_path
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.sealing import compute_padded_size
from coldfold_agent.state_directory import SnapshotDirectory
from coldfold_agent.submit.cache import FileCache
from coldfold_agent.submit.completeness import compare_with_baselines, find_mount_points
from coldfold_agent.submit.contents import ScanItem
from coldfold_agent.submit.excludes import Excludes
from coldfold_agent.submit.reading import SourceReader
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.submit.scan import Scanner
from coldfold_agent.submit.series import SeriesHistory, derive_sources_label, load_series_history
from coldfold_agent.submit.snapshot_writer import SnapshotWriter, SubmitTotals
from coldfold_agent.submit.sources import Sources
from coldfold_agent.submit.staging import BudgetedStaging, Staging
from coldfold_common.errors import ColdfoldError, DamageError, NotFoundError, UsageError
from coldfold_storage import layout
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.clock import check_clock_against_log, check_clock_against_store
from coldfold_storage.runtime import BoundedExecutor
from coldfold_storage.snapshots import Manifest, SeriesAssignment, Snapshot
from coldfold_storage.store.base import Bytes

_IN_FLIGHT_BYTES = 32 << 20


@dataclass(frozen=True)
class SubmitResult:
    """The manifest that a submit wrote, and its counts."""

    manifest: Manifest
    totals: SubmitTotals


def submit_snapshot(agent: Agent, request: SubmitRequest) -> SubmitResult:
    """Read the sources of `request` and write a snapshot, which is visible once its manifest exists."""
    return _Submitter(agent, request).run()


def preview_submit(
    agent: Agent, request: SubmitRequest, report_path: Callable[[str, bool], None]
) -> SubmitTotals:
    """Call `report_path(path, would_be_read)` for each path that a submit would save. Write nothing."""
    if request.stream:
        raise UsageError("--dry-run cannot preview a stream")
    totals = SubmitTotals()
    submitter = _Submitter(agent, request)
    cache_path = None if request.force else state_directory.find_newest_cache(agent, submitter.sources_hash)
    with ExitStack() as stack:
        for item in FileCache(cache_path, stack).apply(submitter.create_scanner()):
            if isinstance(item, Omission):
                totals.add_omission(agent, item)
            elif not (item.segment and item.segment.offset):
                report_path(format_path(item.path[1:]), item.segment is None)
                if item.segment is None or item.signature:
                    totals.add_file(item.stat_result.st_size, item.segment is None)
    return totals


class _Submitter:
    def __init__(self, agent: Agent, request: SubmitRequest) -> None:
        self._agent, self._request = agent, request
        self._created = agent.repository.runtime.now()
        request.validate(self._created)
        self._excludes = Excludes(request.excludes, request.exclude_files)
        if request.stream:
            self._paths = [request.stream.get_path()]
        else:
            self._sources = Sources(request.paths)
            self._paths = self._sources.paths
        series_name = (request.series or "default").encode()
        self.sources_hash = xxhash.xxh64_hexdigest(b"\0".join([series_name, *self._paths]))
        self._listing_paths = [path[1:] for path in self._paths]
        command = map(os.fsencode, request.stream.command if request.stream else ())
        label = derive_sources_label(agent.keys, [*self._listing_paths, *command])
        self._series = SeriesAssignment(request.series or label, label)

    def create_scanner(self) -> Scanner:
        return Scanner(self._agent, self._sources, self._excludes, self._request.one_file_system)

    def run(self) -> SubmitResult:
        agent, repository = self._agent, self._agent.repository
        check_clock_against_log(repository)
        snapshot_id = repository.runtime.generate_name()
        pool = repository.runtime.create_pool(1)
        self._system_snapshots = pool.submit(self._list_system_snapshots)
        self._series_history = pool.submit(self._load_series_history)
        pool.shutdown(wait=False)
        with state_directory.create_snapshot_directory(
            agent, self._created, self.sources_hash, snapshot_id
        ) as directory:
            try:
                result = self._write_parts(directory)
            except BaseException:
                shutil.rmtree(directory.path, ignore_errors=True)
                raise
            # The spool is kept if this fails, because the store may still have created the manifest.
            result.manifest.write(repository.store, layout.make_manifest_key(agent.system, snapshot_id))
            state_directory.delete_obsolete_state(agent, self._system_snapshots.result())
        return result

    def _list_system_snapshots(self) -> list[Snapshot]:
        try:
            return list_snapshots(self._agent.repository, self._agent.system, forgotten=True)
        except DamageError as error:
            # Safe to continue: with no earlier snapshots, `expires` is only later and more blocks are staged.
            self._agent.progress.warn(f"warning: {error}")
            return []

    def _load_series_history(self) -> SeriesHistory:
        snapshots = self._system_snapshots.result()
        return load_series_history(self._agent, snapshots, self._listing_paths, self._series)

    def _write_parts(self, directory: SnapshotDirectory) -> SubmitResult:
        agent, repository, request = self._agent, self._agent.repository, self._request
        writes = BoundedExecutor[None](repository.runtime, max_bytes=_IN_FLIGHT_BYTES, wait_on_exit=False)

        def create_object(key: str, data: Bytes) -> None:
            writes.submit(partial(repository.store.create, key, data), len(data))
            list(writes.take_completed())

        with writes, ExitStack() as stack:
            mount_points = set() if request.stream else find_mount_points(self._paths)
            writer = SnapshotWriter(agent, directory, create_object, {*self._listing_paths, *mount_points})
            self._write_items(directory, writer, stack)
            writer.cache.finish()
            parts = writer.recipe.finish()
            writer.listing.index.mount_points = sorted(mount_points & writer.populated_roots)
            listing_part_sizes = writer.listing.finish(self._listing_paths)
            list(writes.drain())
        key = layout.make_listing_part_key(agent.system, directory.snapshot_id, len(listing_part_sizes) - 1)
        try:
            check_clock_against_store(repository, key)
        except NotFoundError:
            raise ColdfoldError(
                f"{key} is missing; `gc` sweeps the parts of a submit that stalled for weeks: run it again"
            ) from None
        totals, system_snapshots = writer.totals, self._system_snapshots.result()
        manifest = Manifest(
            id=directory.snapshot_id,
            system=agent.system,
            agent=agent.id,
            has_spool=directory.spool.exists(),
            created=self._created,
            ordinal=1 + max((snapshot.manifest.ordinal for snapshot in system_snapshots), default=0),
            parts=parts,
            listing_bytes=listing_part_sizes,
            listing_checksums=writer.listing.checksums,
            series=self._series.series,
            sources_label=self._series.sources_label,
            tags=tuple(dict.fromkeys(request.tags)),
            size_bytes=totals.size_bytes and compute_padded_size(totals.size_bytes),
            file_count=totals.file_count,
            omission_count=totals.omission_count,
            staged=bool(request.stage or request.stream),
            accepts_shrink=request.accept_shrink,
        )
        self._add_to_series(manifest, writer, self._series_history.result())
        return SubmitResult(manifest, totals)

    def _add_to_series(self, manifest: Manifest, writer: SnapshotWriter, series: SeriesHistory) -> None:
        """Set the fields of `manifest` that depend on its series: completeness, expiry and restore rate."""
        agent = self._agent
        history, manifest.series_assignments = series.snapshots, series.assignments
        if manifest.has_implicit_series and not history:
            agent.progress.warn(f"starting the series {manifest.series} for these sources (see --series)")
        if not manifest.accepts_shrink:
            manifest.baseline_ids, shortfall = compare_with_baselines(
                agent, manifest, writer.listing.index, writer.populated_roots, series
            )
            if shortfall:
                manifest.shortfall, writer.totals.shortfall = shortfall
                agent.progress.warn(
                    f"snapshot {manifest.id} is incomplete: {shortfall.detail}. The last complete snapshot "
                    "is kept until the data is back; if the change is intended, back up with --accept-shrink"
                )
        manifest.expires, manifest.restores_per_year = self._request.compute_expiry_and_restore_rate(
            self._created, history, has_shortfall=bool(manifest.shortfall)
        )

    def _write_items(self, directory: SnapshotDirectory, writer: SnapshotWriter, stack: ExitStack) -> None:
        agent, request = self._agent, self._request
        start_ns = os.stat(directory.path).st_mtime_ns  # The file system's clock, which also sets ctimes.
        newest_cache, ready_cache = state_directory.find_newest_cache(agent, self.sources_hash), None
        staging: Staging | None = None
        if request.stage or request.stream or request.stage_recent:
            ready_ids = state_directory.get_ready_snapshot_ids(self._system_snapshots.result())
            ready_cache = state_directory.find_newest_cache(agent, self.sources_hash, ready_ids)
            if request.stage or request.stream:
                staging = Staging(agent, directory.spool, ready_cache)
            else:
                priority_paths = frozenset(request.priority_paths)
                staging = BudgetedStaging(agent, directory.spool, ready_cache, start_ns, priority_paths)
            stack.callback(staging.close)
        executor = stack.enter_context(TaskExecutor(agent.repository.runtime))
        reader = SourceReader(agent, executor, staging, directory.path, start_ns)
        agent.progress.begin_step("Reading", self._get_total_bytes())
        self._system_snapshots.add_done_callback(self._estimate_total_bytes)
        if request.stream:
            writer.write_items(stack.enter_context(closing(reader.read_stream(request.stream))))
        else:
            items: Iterable[ScanItem | Omission] = self.create_scanner()
            # A file that is found in a cache is not read, so not spooled. For a file that is to be staged,
            # only the cache of a ready snapshot qualifies.
            if ready_cache and not request.force:
                items = FileCache(ready_cache, stack).apply(items)
            if newest_cache != ready_cache and not (request.force or request.stage):
                items = FileCache(newest_cache, stack).apply(items, staging.should_stage if staging else None)
            writer.write_items(stack.enter_context(closing(reader.read_files(items))))
        if staging:
            staging.finish()

    def _get_total_bytes(self) -> int | None:
        """Return the size of the sources if all are regular files."""
        stat_results = [os.stat(path) for path in self._request.paths]
        are_files = stat_results and all(stat.S_ISREG(result.st_mode) for result in stat_results)
        return sum(result.st_size for result in stat_results) if are_files else None

    def _estimate_total_bytes(self, snapshots: Future[list[Snapshot]]) -> None:
        """Set the progress total to the size of the previous snapshot of the same sources."""
        directories = state_directory.list_snapshot_directories(self._agent)
        ids = {entry.snapshot_id for entry in directories if entry.sources_hash == self.sources_hash}
        if not snapshots.exception() and (earlier := [s for s in snapshots.result() if s.id in ids]):
            self._agent.progress.set_total(earlier[-1].manifest.size_bytes)

"""Splits a system's open plans into upload tasks, skipping containers that have a receipt."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import compress, islice, repeat

import numpy as np

from coldfold_agent import state_directory
from coldfold_agent.agent import Agent
from coldfold_agent.listing.locations import BlockLocation, locate_blocks
from coldfold_agent.listing.reader import Listing
from coldfold_agent.spool import Spool
from coldfold_agent.upload.assignments import Assignments
from coldfold_agent.upload.block_encoder import UploadTask
from coldfold_agent.upload.receipts import StoredContainers, read_receipted_containers
from coldfold_common.errors import DamageError, TransientError
from coldfold_storage.catalogue import read_catalogue
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import PlannedContainer, UploadPlan
from coldfold_storage.snapshots import Manifest, OpenPlan

_TASK_BYTES = 2 << 20
_TASK_BLOCKS = 1024
_REFRESH_SECONDS = 60.0


class UploadTaskSource:
    """Iterates over the tasks of `plans`, in slot order. Spools stay open until `stack` closes."""

    def __init__(
        self,
        agent: Agent,
        assignments: Assignments,
        plans: list[OpenPlan],
        requested_id: str | None,
        stack: ExitStack,
        on_damage: Callable[[DamageError], None],
    ) -> None:
        self._agent, self._stack, self._on_damage = agent, stack, on_damage
        self._assignments, self._plans, self._requested_id = assignments, plans, requested_id
        directories = state_directory.list_snapshot_directories(agent)
        self._directories = {directory.snapshot_id: directory for directory in directories}
        self._stored = StoredContainers(agent)
        self._sources: tuple[str, Listing | None, Spool | None] = ("", None, None)
        self._pending = Intervals.from_ranges(*(plan.pending for plan in plans))
        self._refreshed_at = agent.repository.runtime.now()
        self.released = Intervals.from_ranges()
        """Containers of older snapshots that were skipped, to be planned for the requested snapshot."""
        self.snapshots_without_spool = {
            snapshot_id
            for snapshot_id in {plan.snapshot_id for plan in plans}
            if assignments.must_wait_for_spool(snapshot_id, self._directories.get(snapshot_id))
        }

    def __iter__(self) -> Iterator[UploadTask]:
        agent = self._agent
        total_bytes = sum(plan.size_bytes for plan in self._plans)
        agent.progress.begin_step("Uploading", total_bytes)
        with agent.repository.runtime.create_pool(1) as pool:
            receipted = pool.submit(read_receipted_containers, agent)
            for plan, planned in agent.repository.runtime.map(self._read_plan, self._plans, workers=1):
                if isinstance(planned, DamageError):
                    self._on_damage(planned)
                    continue
                missing = []
                for container in _select(planned, Intervals.from_ranges(plan.pending)):
                    is_stored = container.container_id in self._stored
                    if not _select([container], receipted.result()):
                        if is_stored:
                            yield UploadTask(plan.snapshot_id, container)
                        else:
                            missing.append(container)
                if self._requested_id not in (None, plan.snapshot_id):
                    missing_ids = Intervals.from_points([container.container_id for container in missing])
                    self.released |= missing_ids & self._assignments.select_releasable(plan)
                    missing = _select(missing, missing_ids - self.released)
                total_bytes -= plan.size_bytes * (len(planned) - len(missing)) // max(len(planned), 1)
                agent.progress.set_total(total_bytes)
                if missing := _select(missing, self._pending):
                    yield from self._split_containers(plan, missing)

    def _is_pending(self, container: PlannedContainer) -> bool:
        """Return False once the catalogue shows that `container` was revoked or its snapshot forgotten."""
        agent, now = self._agent, self._agent.repository.runtime.now()
        if now - self._refreshed_at >= _REFRESH_SECONDS:
            self._refreshed_at = now
            with suppress(DamageError, TransientError):
                plans = Assignments(agent, read_catalogue(agent.repository, agent.system)).plans
                self._pending = Intervals.from_ranges(*(plan.pending for plan in plans))
        return bool(_select([container], self._pending))

    def _read_plan(self, plan: OpenPlan) -> tuple[OpenPlan, list[PlannedContainer] | DamageError]:
        try:
            return plan, list(UploadPlan.read(self._agent.repository.store, plan.key).iter_containers())
        except DamageError as error:
            return plan, error

    def _split_containers(self, plan: OpenPlan, containers: list[PlannedContainer]) -> Iterator[UploadTask]:
        manifest = self._assignments.snapshots[plan.snapshot_id].manifest
        listing, spool = self._open_sources(manifest)
        first_block = sum(earlier.block_count for earlier in manifest.parts[: plan.part_index])
        block_indexes = first_block + np.concatenate([container.positions for container in containers])
        locations: Iterator[BlockLocation | None] = repeat(None)
        if listing:
            locations = locate_blocks(listing, block_indexes, lambda _, error: self._on_damage(error))
        max_block_bytes = self._agent.repository.config.chunking.max_bytes
        for container in containers:
            if not self._is_pending(container):
                list(islice(locations, len(container.positions)))
                continue
            first_slot = size_bytes = 0
            task_locations: list[BlockLocation | None] = []
            for location in islice(locations, len(container.positions)):
                if size_bytes >= _TASK_BYTES or len(task_locations) == _TASK_BLOCKS:
                    yield UploadTask(manifest.id, container, first_slot, task_locations, spool, size_bytes)
                    first_slot, task_locations, size_bytes = first_slot + len(task_locations), [], 0
                task_locations.append(location)
                size_bytes += location[2] if location else max_block_bytes
            yield UploadTask(manifest.id, container, first_slot, task_locations, spool, size_bytes)

    def _open_sources(self, manifest: Manifest) -> tuple[Listing | None, Spool | None]:
        if self._sources[0] != manifest.id:
            listing = spool = None
            try:
                listing = Listing(self._agent.keys, manifest)
            except DamageError as error:
                self._on_damage(error)
            if (directory := self._directories.get(manifest.id)) and directory.spool.exists():
                spool = self._stack.enter_context(closing(Spool(directory.spool)))
            self._sources = (manifest.id, listing, spool)
        return self._sources[1:]


def _select(containers: list[PlannedContainer], ids: Intervals) -> list[PlannedContainer]:
    mask = ids.contains(np.array([container.container_id for container in containers], np.int64))
    return list(compress(containers, mask.tolist()))

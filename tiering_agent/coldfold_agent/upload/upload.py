"""Uploads the containers that BatchDedup planned for this system. An interrupted upload can be resumed."""

from collections.abc import Collection, Iterable
from contextlib import ExitStack, closing
from functools import partial

import msgspec
from msgspec.structs import replace

from coldfold_agent import state_directory
from coldfold_agent.agent import Agent
from coldfold_agent.chunking import choose_worker_count
from coldfold_agent.listing.entries import Omission, format_path
from coldfold_agent.locks import acquire_upload_lock
from coldfold_agent.processes import TaskExecutor
from coldfold_agent.progress import MAX_REPORTED_PATHS
from coldfold_agent.upload.assignments import Assignments
from coldfold_agent.upload.block_encoder import UploadTask, encode_blocks
from coldfold_agent.upload.receipts import (
    HEARTBEAT_SECONDS,
    ReceiptWriter,
    load_stored_slot_table,
    write_receipt,
)
from coldfold_agent.upload.sources import EncodeResult
from coldfold_agent.upload.tasks import UploadTaskSource
from coldfold_common.errors import AlreadyExistsError, DamageError, NotFoundError
from coldfold_storage.catalogue import Catalogue, find_referrers, read_catalogue
from coldfold_storage.containers import SlotTable, build_container
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import PlannedContainer, Receipt
from coldfold_storage.runtime import DAY, BoundedExecutor
from coldfold_storage.snapshots import OpenPlan, Snapshot

_IN_FLIGHT_BYTES = 96 << 20
_ACTIVE_AGENT_SECONDS = 7 * DAY

_Transfers = BoundedExecutor[tuple[SlotTable, bool]]
"""Each result is a slot table, and whether its container was already in the store."""


class UploadReport(msgspec.Struct):
    """The counts and failures of one or more uploads."""

    containers: int = 0
    blocks: int = 0
    stored_bytes: int = 0
    resumed_containers: int = 0
    """Containers that were already in the store and lacked only a receipt."""
    invalid_slot_count: int = msgspec.field(default=0, name="void_blocks")
    """Slots that are invalid because their blocks could not be read."""
    changed: list[str] = []
    """Files that changed or became unreadable after the submit."""
    problems: list[str] = []
    """Damaged plans and listings."""
    deferred_snapshots: list[str] = []
    """Snapshots whose plans were left open because their spools are not in the state directory."""


def upload_containers(
    agent: Agent,
    catalogue: Catalogue | None = None,
    uploaded: UploadReport | None = None,
    *,
    requested_id: str | None = None,
    skipped_ids: Collection[str] = (),
) -> UploadReport:
    """Upload this agent's open plans, except those of `skipped_ids`, and add the figures to `uploaded`.

    `requested_id` limits it to what that snapshot needs. Passing a recent `catalogue` saves reading it.
    """
    catalogue = catalogue or read_catalogue(agent.repository, agent.system)
    uploaded = uploaded or UploadReport()
    _warn_of_other_agents(agent, catalogue.snapshots)
    assignments = Assignments(agent, catalogue)
    if assignments.plans or assignments.select_cancelled():
        with acquire_upload_lock(agent) as has_waited:
            if has_waited:
                catalogue = read_catalogue(agent.repository, agent.system)
                assignments = Assignments(agent, catalogue)
            plans = [plan for plan in assignments.plans if plan.snapshot_id not in skipped_ids]
            if requested_id:
                required = assignments.select_required(requested_id)
                plans = [
                    replace(plan, pending=pending.to_ranges())
                    for plan in plans
                    if (pending := Intervals.from_ranges(plan.pending) & required)
                ]
            _Uploader(agent, uploaded, assignments).run(plans, requested_id)
    state_directory.delete_obsolete_state(agent, catalogue.snapshots)
    return uploaded


def _warn_of_other_agents(agent: Agent, snapshots: list[Snapshot]) -> None:
    activity_cutoff = agent.repository.runtime.now() - _ACTIVE_AGENT_SECONDS
    other_ids = {
        snapshot.manifest.agent
        for snapshot in snapshots
        if not agent.owns_snapshot(snapshot) and snapshot.manifest.created > activity_cutoff
    }
    if other_ids:
        agent.warn_once(
            f"system name {agent.system} is used by this agent ({agent.id}) and by "
            f"{', '.join(sorted(other_ids))}; each is backed up separately. Give each host its own "
            "--system, or, if this host replaces the other, set COLDFOLD_AGENT_ID to the other's id"
        )


class _Uploader:
    def __init__(self, agent: Agent, uploaded: UploadReport, assignments: Assignments) -> None:
        self._agent, self._report, self._assignments = agent, uploaded, assignments
        # A request is safe to abandon, and may be in the middle of minutes of retries.
        self._transfers = _Transfers(agent.repository.runtime, max_bytes=_IN_FLIGHT_BYTES, wait_on_exit=False)
        self._receipts = ReceiptWriter(agent)
        self._last_changed_path = b""
        self._blocks: list[bytes] = []
        self._deferred_containers: list[int] = []

    def run(self, plans: list[OpenPlan], requested_id: str | None) -> None:
        agent, runtime, assignments = self._agent, self._agent.repository.runtime, self._assignments
        with ExitStack() as stack:
            stack.callback(runtime.run_periodically(self._receipts.send_heartbeat, HEARTBEAT_SECONDS))
            stack.enter_context(self._transfers)
            tasks = UploadTaskSource(agent, assignments, plans, requested_id, stack, self._record_damage)
            encode = partial(encode_blocks, agent.keys, stack.enter_context(TaskExecutor(runtime)))
            results = runtime.map(encode, tasks, choose_worker_count(runtime))
            for task, result in stack.enter_context(closing(results)):
                self._add_blocks(task, result, task.snapshot_id in tasks.snapshots_without_spool)
                agent.progress.advance(task.size_bytes)
                self._record_transfers(self._transfers.take_completed())
                self._receipts.write_if_due()
            self._record_transfers(self._transfers.drain())
        self._receipts.write()
        released = tasks.released | assignments.select_cancelled()
        if deferred := Intervals.from_points(self._deferred_containers):
            for plan in plans:
                released |= deferred & assignments.select_releasable(plan)
        if released:
            write_receipt(agent, Receipt([], released=released.to_ranges()))

    def _add_blocks(self, task: UploadTask, result: EncodeResult, lacks_spool: bool) -> None:
        """Append the blocks of `task` to its container, and start the transfer when all slots are present."""
        planned, blocks = task.container, self._blocks
        if result.cache_is_stale:
            state_directory.drop_caches(self._agent)
        if not lacks_spool:
            self._record_changes(result.changed)
        blocks += [result.blocks.get(index, b"") for index in range(len(task.locations))]
        if not task.locations:
            self._record_transfers(self._transfers.submit(partial(self._load_stored, planned)))
        elif len(blocks) == len(planned.positions) and lacks_spool and not all(blocks):
            blocks.clear()
            self._defer_container(planned.container_id, task.snapshot_id)
        elif len(blocks) == len(planned.positions):
            table, data = build_container(
                planned.container_id, self._agent.system, planned.tier, planned.fingerprints, blocks
            )
            blocks.clear()
            self._receipts.begin_transfer(planned.container_id, task.snapshot_id)
            put = partial(self._put_container, planned, table, data)
            self._record_transfers(self._transfers.submit(put, len(data)))

    def _defer_container(self, container: int, snapshot_id: str) -> None:
        """Leave `container` pending, because its missing blocks may be in another state directory."""
        self._deferred_containers.append(container)
        if snapshot_id not in self._report.deferred_snapshots:
            self._report.deferred_snapshots.append(snapshot_id)
        self._agent.warn_once(
            f"snapshot {snapshot_id} needs its spool, which is not in {self._agent.state_dir}, so its upload "
            "stays open; run `coldfold upload` with the user and COLDFOLD_STATE_DIR that submitted it. "
            f"If the spool is lost, back up again and run `coldfold forget {snapshot_id}`"
        )

    def _put_container(
        self, planned: PlannedContainer, table: SlotTable, data: bytes
    ) -> tuple[SlotTable, bool]:
        store, policy = self._agent.repository.store, self._agent.repository.config.policy
        try:
            if table.sizes.any():
                store.create(table.container_key, data, policy.get_class_label(table.tier))
        except AlreadyExistsError:
            return self._load_stored(planned)
        return table, False

    def _load_stored(self, planned: PlannedContainer) -> tuple[SlotTable, bool]:
        return load_stored_slot_table(self._agent, planned), True

    def _record_transfers(self, results: Iterable[tuple[SlotTable, bool]]) -> None:
        uploaded = self._report
        for table, was_stored in results:
            valid_count = int((table.sizes > 0).sum())
            uploaded.invalid_slot_count += len(table.sizes) - valid_count
            if was_stored:
                uploaded.resumed_containers += 1
            elif valid_count:
                uploaded.containers += 1
                uploaded.blocks += valid_count
                uploaded.stored_bytes += table.container_bytes
            self._receipts.add(table)

    def _record_changes(self, changes: list[Omission]) -> None:
        for change in changes:
            path, changed = format_path(change.path), self._report.changed
            if change.path != self._last_changed_path and path not in changed:
                self._agent.progress.warn(f"not uploaded: {path}: {change.reason}")
                if len(changed) < MAX_REPORTED_PATHS:
                    changed.append(path)
            self._last_changed_path = change.path

    def _record_damage(self, error: DamageError) -> None:
        if str(error) not in self._report.problems and not self._is_outdated(error):
            self._report.problems.append(str(error))
            self._agent.progress.warn(str(error))

    def _is_outdated(self, error: DamageError) -> bool:
        """Return True if `error` is about a plan that was closed and swept during this upload."""
        repository, system = self._agent.repository, self._agent.system
        return isinstance(error, NotFoundError) and not find_referrers(repository, system, error.key).plans

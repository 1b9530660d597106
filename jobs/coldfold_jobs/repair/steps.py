"""The actions of a repair. They run under its lease, and their changes to the state form one commit."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import batched

from msgspec.structs import replace

from coldfold_common.errors import AlreadyExistsError, DamageError
from coldfold_jobs.check.containers import read_recipe_copy
from coldfold_jobs.check.findings import CheckFindings, get_slot_addresses, record_read_errors
from coldfold_jobs.check.invalidation import invalidate_slots, record_faults
from coldfold_jobs.check.scrub import ScrubOptions, read_actual_sizes, scrub_containers, scrub_listings
from coldfold_jobs.check.structure import get_config_keys
from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_jobs.engines.base import Engine, map_tasks
from coldfold_jobs.lifecycle.ingest import ingest_manifests
from coldfold_jobs.lifecycle.reconcile import reconcile_state, revert_to_partial
from coldfold_jobs.recipe_parts import iter_recipe_parts
from coldfold_jobs.reindex import index_containers
from coldfold_jobs.run import JobRun
from coldfold_storage import layout
from coldfold_storage.config import encode_config
from coldfold_storage.containers import read_embedded_slot_table
from coldfold_storage.intervals import Intervals
from coldfold_storage.recipes import write_part
from coldfold_storage.repository import Repository
from coldfold_storage.state import DeletionList
from coldfold_storage.store.base import Bytes, Store
from coldfold_storage.tables.containers import ContainerColumns, ContainerRow

MAX_TASK_SLOT_TABLES = 1024


@dataclass(kw_only=True)
class RepairActions:
    """Each method is the action of one `RepairStep`. Those that read data add to `findings`."""

    run: JobRun
    """Its inputs are only the damaged manifests and receipts."""
    engine: Engine
    findings: CheckFindings
    containers: ContainerColumns
    without_slot_table: ContainerColumns
    to_scrub: ContainerColumns
    wait_seconds: float
    abandoned_ids: Intervals = field(default_factory=Intervals.from_ranges)

    def rewrite_config(self) -> None:
        """Replace the damaged copy of the config."""
        repository = self.run.repository
        for key in filter(self.findings.damage.__contains__, get_config_keys(repository)):
            with record_read_errors(self.findings, key):
                _replace_object(repository.store, key, encode_config(repository.config))

    def fill_commit_log(self) -> None:
        """Write the missing commits. A stalled job could otherwise publish under one of their numbers."""
        for key in self.findings.damage:
            if (commit_number := layout.parse_commit_number(key)) is not None:
                commit = replace(self.run.lease.commit, number=commit_number, lease_owner=None)
                with suppress(AlreadyExistsError):
                    commit.write(self.run.repository.store, key)

    def discard_later_views(self) -> None:
        """Detach the state from its catalogues and Delta logs, which later runs may have superseded."""
        self.run.state.discard_views(self.run.number)

    def complete_state(self) -> None:
        """Mark the unused slots as damaged, since only the unreadable state recorded which ones were."""
        unused_slots = self.findings.undecryptable_slots
        self.run.state.mark_slots_damaged(unused_slots, unused_slots)

    def replace_deletion_lists(self) -> None:
        """Replace the unreadable deletion lists with empty ones. The next sweep finds their objects again."""
        for corrupt_key in [deletion.list_key for deletion in self.run.state.pending_deletions]:
            if corrupt_key in self.findings.damage:
                DeletionList([]).write(self.run.repository.store, key := self.run.make_key("condemned"))
                self.run.state.replace_deletion_list(corrupt_key, key)

    def rewrite_recipes(self) -> None:
        """Write both copies of each recipe part again, from the readable one."""
        run, sources = self.run, self.findings.recipes_to_rewrite
        store, pending_ids = run.repository.store, run.state.get_pending_containers()

        def rewrite_part(location: tuple[str, int]) -> None:
            snapshot, part_index = run.state.snapshots[location[0]], location[1]
            recipe = read_recipe_copy(store, list(iter_recipe_parts(snapshot))[part_index], sources[location])
            snapshot.parts[part_index] = write_part(store, run.make_key("recipe"), recipe, pending_ids)

        list(run.repository.runtime.map(rewrite_part, sources))

    def recheck_faults(self) -> None:
        """Replace the recorded faults with the current ones. Those that need the key to detect are kept."""
        snapshots = [snapshot for snapshot in self.run.state.snapshots.values() if snapshot.faults]
        self.findings.merge([scrub_listings(self.run.repository, self.engine, snapshots)])
        for snapshot in snapshots:
            kept_keys = {layout.make_listing_prefix(snapshot.system, snapshot.id), *self.findings.read_errors}
            snapshot.faults = {key: error for key, error in snapshot.faults.items() if key in kept_keys}
        self.record_faults()

    def record_faults(self) -> None:
        """Add the faults that the check found to their snapshots."""
        record_faults(self.run.state, self.findings)

    def abandon_plans(self) -> None:
        """Close the unreadable upload plans. `invalidate_slots` must follow, to replan their blocks."""
        plans = [plan for plan in self.run.state.plans if plan.key in self.findings.damage]
        self.abandoned_ids = Intervals.from_ranges(*(plan.pending for plan in plans))
        self.run.state.close_containers(self.abandoned_ids)

    def restore_slot_tables(self) -> None:
        """Copy embedded slot tables to slots/. A container without either copy is unreadable."""
        groups = batched(self.without_slot_table.iter_rows(), MAX_TASK_SLOT_TABLES, strict=False)
        results = map_tasks(self.run.repository, self.engine, _restore_group, None, groups)
        restored_ids = [container_id for result in results for container_id in result.corrected_rows]
        self.findings.merge(results).without_slot_table -= Intervals.from_points(restored_ids)

    def scrub_containers(self) -> None:
        """Read the resized and quarantined containers, and restore the damaged slots that are intact."""
        repository, state, findings = self.run.repository, self.run.state, self.findings
        containers = findings.correct_rows(self.to_scrub)
        containers = containers.select(Intervals.from_points(self.to_scrub.ids).contains(containers.ids))
        options = ScrubOptions.from_state(state)
        findings.merge([scrub_containers(repository, self.engine, containers, options)])
        findings.corrected_rows |= read_actual_sizes(repository.store, containers, findings)
        state.restore_slots(findings.verified_slots)

    def rebuild_containers_table(self) -> None:
        """Write the containers table with all corrections."""
        self.run.replace_containers_table(self.findings.correct_rows(self.containers))

    def invalidate_slots(self) -> None:
        """Invalidate the unreadable slots. It precedes `rebuild_index`, which discards their fingerprints."""
        findings, abandoned = self.findings, self.abandoned_ids.to_addresses()
        unreadable = findings.unreadable_slots - findings.verified_slots
        invalidate_slots(self.run, self.engine, unreadable, findings.undecryptable_slots, abandoned)

    def rebuild_index(self) -> None:
        """Rebuild the index from the slot tables and open plans, and flag missing blocks for a new lookup."""
        state, containers = self.run.state, self.findings.correct_rows(self.containers)
        state.clear_index()
        indexable = containers.select(~self.findings.without_slot_table.contains(containers.ids))
        index_containers(self.run, self.engine, indexable, rewrite=True, plans=state.plans)
        for snapshot in state.snapshots.values():
            snapshot.needs_replanning |= any(p.missing_count and p.requested_count for p in snapshot.parts)

    def index_restored_slots(self) -> None:
        """Rebuild the index if `scrub_containers` has restored a slot."""
        if self.findings.verified_slots:
            self.rebuild_index()

    def update_snapshot_states(self) -> None:
        """Derive each snapshot's state from its faults and missing blocks."""
        reconcile_state(self.run)
        revert_to_partial(self.run, self.run.state.snapshots.values())

    def discard_pending_objects(self) -> None:
        """Fail the snapshots of the unreadable manifests, and delete those and the unreadable receipts."""
        ingest_manifests(self.run)
        self.run.consumed_keys += self.run.inputs.receipts

    def delete_agent_reports(self) -> None:
        """Delete the unreadable agent reports after the commit."""
        self.run.consumed_keys += (key for key in self.findings.damage if key.startswith(layout.AGENTS))

    def rewrite_views(self) -> None:
        """Derive the catalogues, the snapshots table and the Delta logs from the state."""
        self.discard_later_views()
        self.run.publisher.derive_views(renew_logs=True)

    def find_other_copies(self) -> None:
        """Run BatchDedup if a snapshot needs planning. It takes its own lease, so it follows the commit."""
        if any(snapshot.needs_replanning for snapshot in self.run.state.snapshots.values()):
            run_batch_dedup(self.run.repository, self.engine, self.wait_seconds)


def _restore_group(_: None, repository: Repository, rows: Sequence[ContainerRow]) -> Iterator[CheckFindings]:
    def restore_slot_table(row: ContainerRow) -> CheckFindings:
        findings = CheckFindings()
        with record_read_errors(findings, layout.make_container_key(row.uploader, row.id)):
            try:
                table = read_embedded_slot_table(repository.store, row.uploader, row.id)
            except DamageError:
                return CheckFindings(unreadable_slots=get_slot_addresses(row.id))
            _replace_object(repository.store, layout.make_slot_table_key(row.id), table.encoded)
            findings.corrected_rows[row.id] = ContainerRow.from_slot_table(table, row.created)
        return findings

    yield CheckFindings().merge(repository.runtime.map(restore_slot_table, rows))


def _replace_object(store: Store, key: str, data: Bytes) -> None:
    """Replace an unreadable object with its original bytes, so a crash after the deletion loses nothing."""
    store.delete([key])
    store.create(key, data)

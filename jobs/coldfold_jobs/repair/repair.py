"""Plans a repair as a list of steps, and executes them. `repair --dry-run` prints the same list."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import msgspec

from coldfold_jobs.check.commit_log import ROLLBACK_KEY, CommitFinder
from coldfold_jobs.check.findings import CheckFindings, Inspection
from coldfold_jobs.check.selection import ReadCost
from coldfold_jobs.check.structure import inspect_commit
from coldfold_jobs.engines.base import Engine
from coldfold_jobs.lifecycle.reconcile import select_undamaged
from coldfold_jobs.repair.steps import RepairActions
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobInputs, JobRun
from coldfold_storage import layout
from coldfold_storage.commits import Commit
from coldfold_storage.intervals import Intervals
from coldfold_storage.lease import acquire_lease
from coldfold_storage.repository import Repository
from coldfold_storage.store.base import Store
from coldfold_storage.tables.containers import ContainerColumns
from coldfold_storage.tables.delta import parse_log_version


class RepairReport(JobReport):
    """The result of a repair. Its `problems` are the damage that remains."""

    found: list[str] = []
    steps: list[str] = []
    """The descriptions of the planned steps in a dry run, and otherwise of the executed ones."""
    price: ReadCost = msgspec.field(default_factory=ReadCost)


class RepairStep[Target](NamedTuple):
    """An action, with the description under which it is announced and reported."""

    description: str
    action: Callable[[Target], object]

    def execute(self, target: Target, report: RepairReport) -> None:
        """Run the action, and add the description to `report`."""
        self.action(target)
        report.steps.append(self.description)


class RepairPlan(NamedTuple):
    """The steps of a repair in their order of execution, and the containers that they read."""

    steps: list[RepairStep[RepairActions]]
    steps_after_commit: list[RepairStep[RepairActions]]
    without_slot_table: ContainerColumns
    to_scrub: ContainerColumns
    """Resized containers, and quarantined ones whose damaged slots may be intact again."""


def plan_repair(store: Store, inspection: Inspection) -> RepairPlan:
    """Choose the steps for the findings of `inspection`. There are none if nothing can be repaired.

    A step that depends on the result of an earlier one states the condition in its description.
    """
    state, findings, containers = inspection.state, inspection.findings, inspection.containers
    snapshots, actions = state.snapshots, RepairActions

    def count_damaged(*prefixes: str) -> int:
        return sum(key.startswith(prefixes) for key in findings.damage)

    undecryptable = Intervals.from_ranges(state.undecryptable_slots)
    restorable_ids = (Intervals.from_ranges(state.damaged_slots) - undecryptable).to_container_ids()
    scrub_ids = findings.resized_containers | (restorable_ids & state.get_quarantined_containers())
    stored = containers.select(~findings.missing_containers.contains(containers.ids))
    without_slot_table = stored.select(findings.without_slot_table.contains(stored.ids))
    to_scrub = stored.select(scrub_ids.contains(stored.ids))
    table_count, scrub_count = len(without_slot_table.ids), len(to_scrub.ids)
    unreadable_count = findings.unreadable_slots.to_container_ids().count_points()
    list_count = count_damaged(*(deletion.list_key for deletion in state.pending_deletions))
    plan_count = count_damaged(*(plan.key for plan in state.plans))
    recipe_keys = {snapshots[id_].parts[index].key for id_, index in findings.recipes_to_rewrite}
    faulty_count = sum(bool(snapshot.faults) for snapshot in snapshots.values())
    fault_count = sum(k not in recipe_keys and k not in snapshots[id_].faults for id_, k in findings.faults)
    pending_count = count_damaged(layout.SUBMITS, layout.RECEIPTS)

    is_table_damaged = count_damaged(*(file.key for file in state.containers_table.files))
    needs_table = findings.corrected_rows or is_table_damaged or table_count or scrub_count
    needs_invalidation = unreadable_count or plan_count or table_count or scrub_count
    needs_index = findings.is_index_inconsistent or table_count
    may_need_index = scrub_count and not needs_index
    changes_snapshots = recipe_keys or faulty_count or fault_count or needs_invalidation
    needs_states = changes_snapshots or select_undamaged(store, state, snapshots.values())
    slots = (
        f"the unreadable slots of {unreadable_count:,} containers" if unreadable_count else "any lost slots"
    )
    candidates: list[tuple[object, str, Callable[[RepairActions], None]]] = [
        (count_damaged(layout.CONFIG), "rewrite the config from its replica", actions.rewrite_config),
        (count_damaged(layout.COMMITS), "continue the commit log past its damage", actions.fill_commit_log),
        (count_damaged(ROLLBACK_KEY), "roll back to the newest intact state", actions.discard_later_views),
        (inspection.is_state_reconstructed, "rebuild the state from the catalogues", actions.complete_state),
        (list_count, f"discard {list_count:,} unreadable deletion lists", actions.replace_deletion_lists),
        (recipe_keys, f"rewrite {len(recipe_keys):,} recipes from their replicas", actions.rewrite_recipes),
        (faulty_count, f"check the faults of {faulty_count:,} snapshots again", actions.recheck_faults),
        (fault_count, f"record {fault_count:,} faults in their snapshots", actions.record_faults),
        (plan_count, f"abandon {plan_count:,} unreadable upload plans", actions.abandon_plans),
        (table_count, f"restore {table_count:,} slot tables from containers", actions.restore_slot_tables),
        (scrub_count, f"read {scrub_count:,} containers and verify their slots", actions.scrub_containers),
        (needs_table, "rebuild the containers table", actions.rebuild_containers_table),
        (needs_invalidation, f"invalidate {slots}", actions.invalidate_slots),
        (needs_index, "rebuild the index", actions.rebuild_index),
        (may_need_index, "rebuild the index if a slot is intact again", actions.index_restored_slots),
        (needs_states, "update the states of the snapshots", actions.update_snapshot_states),
        (pending_count, "discard the unreadable manifests and receipts", actions.discard_pending_objects),
        (count_damaged(layout.AGENTS), "delete the unreadable agent reports", actions.delete_agent_reports),
    ]
    steps = [RepairStep(description, action) for is_needed, description, action in candidates if is_needed]

    unplanned_states = {snapshot.state for snapshot in snapshots.values() if snapshot.needs_replanning}
    view_keys = [key for key, _ in state.catalogues.values()] + [f.key for f in state.snapshots_table.files]
    has_damaged_view = any(key in findings.damage for key in (inspection.commit.root_key, *view_keys))
    has_damaged_log = any(parse_log_version(key) is not None for key in findings.damage | findings.warnings)
    if steps or has_damaged_view or has_damaged_log or "damaged" in unplanned_states:
        steps.append(RepairStep("rewrite the catalogues, snapshots table and logs", actions.rewrite_views))
    lookup = RepairStep("run BatchDedup if blocks are missing, to find copies", actions.find_other_copies)
    needs_lookup = steps and (unplanned_states or needs_invalidation or needs_index)
    return RepairPlan(steps, [lookup] if needs_lookup else [], without_slot_table, to_scrub)


def run_repair(
    repository: Repository,
    engine: Engine,
    inspection: Inspection,
    plan: RepairPlan,
    report: RepairReport,
    find_commit: CommitFinder,
    wait_seconds: float,
) -> None:
    """Execute `plan` under the lease. If a job has run since `inspection`, inspect and plan again first."""
    log_findings = CheckFindings()

    def read_commit(_: Store) -> Commit:
        log_findings.damage.clear()
        return find_commit(repository, log_findings)

    acquired = acquire_lease(repository, "repair", wait_seconds, lambda commit: commit, read_commit)
    if acquired is None:
        return
    lease, commit = acquired
    with closing(lease):
        if commit != inspection.commit:
            inspection = inspect_commit(repository, engine, commit, log_findings)
            plan = plan_repair(repository.store, inspection)
        manifests, receipts = (
            [key for key in inspection.findings.damage if key.startswith(prefix)]
            for prefix in (layout.SUBMITS, layout.RECEIPTS)
        )
        actions = RepairActions(
            run=JobRun(repository, lease, JobInputs(inspection.state, manifests, receipts), report),
            engine=engine,
            findings=inspection.findings,
            containers=inspection.containers,
            without_slot_table=plan.without_slot_table,
            to_scrub=plan.to_scrub,
            wait_seconds=wait_seconds,
        )

        def execute_steps(_: JobRun) -> None:
            for step in plan.steps:
                step.execute(actions, report)

        actions.run.execute(execute_steps)
    for error in inspection.findings.read_errors.values():
        report.record_problem(error)
    for step in plan.steps_after_commit:
        step.execute(actions, report)

"""Bugs to plant, which show that the simulation can fail. Each patches the product for a `with` block."""

from contextlib import contextmanager
from unittest.mock import patch

from msgspec.structs import replace

from coldfold.workflows import series_status
from coldfold_agent.restore.recipe import RecipeReader
from coldfold_agent.submit import submit
from coldfold_agent.upload import sources, tasks
from coldfold_jobs import finalize, index
from coldfold_jobs.gc import batch, mark, plan, sweep
from coldfold_jobs.lifecycle import receipts
from coldfold_storage import layout, lease, lifecycle
from coldfold_storage.commits import find_newest_commit_number
from coldfold_storage.intervals import Intervals
from coldfold_storage.state import PendingDeletion


def disable_fencing():
    """A run whose commit number is taken publishes under the next free one."""

    def publish(self, root_key, state, next_container_id):
        commit = replace(
            self.commit,
            lease_owner=None,
            root_key=root_key,
            state_key=state,
            next_container_id=next_container_id,
        )
        while not lease._append_commit(self._repository, commit):
            commit = replace(commit, number=find_newest_commit_number(self._repository.store))
        self._is_open = False

    return patch.object(lease.Lease, "publish", publish)


def disable_recipe_reload():
    """On its own, this is harmless to a restore that ends within the grace period."""
    return patch.object(RecipeReader, "reload_if_moved", lambda *_: False)


@contextmanager
def disable_grace_period():
    """Objects are deleted at once, and a restore does not compensate by reloading its recipe."""
    with patch.object(PendingDeletion, "is_due", lambda *_: True), disable_recipe_reload():
        yield


def skip_marking_unfinished_snapshots():
    """BatchGC marks from finished snapshots only."""

    def load_mark_inputs(repository, state, now):
        finished = {
            snapshot_id: snapshot for snapshot_id, snapshot in state.snapshots.items() if snapshot.is_terminal
        }
        return mark.load_mark_inputs(repository, replace(state, snapshots=finished), now)

    return patch.object(batch, "load_mark_inputs", load_mark_inputs)


def skip_upload_fingerprint_check():
    """The upload encrypts the file's current content under the planned fingerprint."""

    class EqualToAll:
        def __eq__(self, _):
            return True

    return patch.object(sources, "compute_fingerprint", lambda *_: EqualToAll())


def accept_late_receipts():
    """A receipt confirms an abandoned container, although it may be scheduled for deletion."""
    abandoned, find_overdue_containers = {}, finalize.find_overdue_containers
    find_plan = receipts._ReceiptReader._find_plan

    def record_overdue_containers(state, *arguments):
        overdue = find_overdue_containers(state, *arguments)
        for open_plan in state.plans:
            for containers in overdue.values():
                abandoned.update(
                    dict.fromkeys(
                        (Intervals.from_ranges(open_plan.pending) & containers).to_points(), open_plan
                    )
                )
        return overdue

    def find_any_plan(self, container_id):
        abandoned_plan = abandoned.get(container_id)
        return find_plan(self, container_id) or (
            abandoned_plan if abandoned_plan and abandoned_plan.snapshot_id in self._state.snapshots else None
        )

    return _apply_both(
        patch.object(finalize, "find_overdue_containers", record_overdue_containers),
        patch.object(receipts._ReceiptReader, "_find_plan", find_any_plan),
    )


def sweep_newer_runs():
    """The sweep ignores run numbers, and deletes by itself: a list in its commit would be fenced with it."""
    iter_obsolete_metadata = sweep._iter_obsolete_metadata

    def delete_newer_objects(run, listed):
        newer = [info.key for info in listed[layout.RUNS] if layout.parse_run_number(info.key) > run.number]
        run.repository.store.delete(newer)
        return iter_obsolete_metadata(run, listed)

    return patch.object(sweep, "_iter_obsolete_metadata", delete_newer_objects)


def expire_last_copies():
    return patch.object(plan, "select_last_copies", lambda _: set())


def skip_baseline_comparison():
    """Neither the agent nor ingestion compares a snapshot with its baseline."""
    return _apply_both(
        patch.object(submit, "compare_with_baselines", lambda *_: ((), None)),
        patch.object(lifecycle, "find_shortfall", lambda *_: ""),
    )


def merge_all_series():
    return patch.object(submit, "derive_sources_label", lambda *_: "auto")


def ignore_newest_snapshot_in_status():
    """`status` looks only at the age of the last complete snapshot."""
    return patch.object(series_status, "_find_snapshot_problems", lambda _: ())


def disable_deadlines():
    return patch.object(finalize, "find_overdue_containers", lambda *_: {})


def disable_index_lookups():
    return patch.object(index, "find_matches", lambda *_: ())


def return_invalid_index_entries():
    """The index returns addresses of slots that were never filled, or were removed."""
    initialize = index.IndexView.__init__

    def initialize_without_invalid_addresses(self, *arguments, **options):
        initialize(self, *arguments, **options)
        self.invalid_addresses = Intervals.from_ranges()

    return patch.object(index.IndexView, "__init__", initialize_without_invalid_addresses)


def mark_ready_before_confirmation():
    update_state = lifecycle.update_state

    def update_state_early(snapshot, *, is_blocked):
        if snapshot.state == "uploading" and not any(part.missing_count for part in snapshot.parts):
            snapshot.state = "ready"
        else:
            update_state(snapshot, is_blocked=is_blocked)

    return patch.object(lifecycle, "update_state", update_state_early)


def disable_upload_resume():
    return _apply_both(
        patch.object(tasks.StoredContainers, "__contains__", lambda *_: False),
        patch.object(tasks, "read_receipted_containers", lambda _: Intervals.from_ranges()),
    )


def retain_orphans():
    build_inventory = batch.build_inventory
    return patch.object(batch, "build_inventory", lambda *arguments: (build_inventory(*arguments)[0], []))


@contextmanager
def _apply_both(first, second):
    with first, second:
        yield

"""The procedure of every job: find work, acquire the lease, change the state, commit, and then delete."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from coldfold_common.errors import ColdfoldError, DamageError, NotFoundError
from coldfold_jobs.report import JobReport
from coldfold_storage import layout
from coldfold_storage.catalogue import list_pending_objects
from coldfold_storage.clock import (
    check_clock_against_log,
    check_clock_against_store,
    has_reference_clock,
    measure_clock_lag,
)
from coldfold_storage.commits import Commit, read_newest_commit
from coldfold_storage.lease import Lease, acquire_lease
from coldfold_storage.publishing import StatePublisher, has_later_log
from coldfold_storage.repository import Repository
from coldfold_storage.state import PendingDeletion, RepositoryState, read_state
from coldfold_storage.tables.containers import ContainerColumns, write_containers


class JobInputs(NamedTuple):
    """The committed state, and the keys of the objects that agents have written since."""

    state: RepositoryState
    manifests: list[str]
    receipts: list[str]
    deferred_counts: dict[str, int] = {}
    """By system, the number of further manifests that await a later run."""
    commit_time: float = 0.0


def load_job_inputs(repository: Repository, commit: Commit) -> JobInputs:
    """Read the state of `commit` while listing the pending manifests and receipts."""
    store = repository.store
    with repository.runtime.create_pool(2) as pool:
        pending = pool.submit(list_pending_objects, store)
        receipts = pool.submit(lambda: [info.key for info in store.list(layout.RECEIPTS)])
        state = read_state(store, commit)
        manifests, deferred_counts = pending.result()
        return JobInputs(state, manifests, receipts.result(), deferred_counts, commit.time)


@dataclass
class JobRun:
    """One lease on the repository. Its steps change `state`, which is committed entirely or not at all."""

    repository: Repository
    lease: Lease
    inputs: JobInputs
    report: JobReport
    grace_seconds: float | None = None
    """Overrides the grace period of every pending deletion."""
    consumed_keys: list[str] = field(default_factory=list)
    """Agents' objects to delete after the commit. Only jobs read them, so they need no grace period."""

    def __post_init__(self) -> None:
        self.state = self.inputs.state
        self.policy = self.repository.config.policy
        self.number = self.lease.commit.number
        self.now = self.expiry_time = self.lease.commit.time
        self.next_container_id = self.lease.commit.next_container_id
        self.publisher = StatePublisher(self.repository, self.lease, self.state)
        self.make_key = self.publisher.make_key

    def reserve_container_ids(self, count: int) -> range:
        """Reserve `count` consecutive container ids that no other run will use."""
        self.next_container_id += count
        return range(self.next_container_id - count, self.next_container_id)

    def replace_containers_table(self, containers: ContainerColumns) -> None:
        """Write `containers` as the whole containers table."""
        self.state.containers_table.replace_files(
            write_containers(self.repository, self.number, containers, self.policy.class_names)
        )

    def execute[Result](self, step: Callable[[JobRun], Result]) -> Result:
        """Run `step`, commit the state, and delete what is due. The lease ends even if this raises."""
        state = self.state
        self.report.runs.append(self.number)
        try:
            store_time = check_clock_against_store(self.repository, layout.make_commit_key(self.number))
            self.expiry_time = min(self.now, store_time)
            is_clock_verified = has_reference_clock(self.repository)
            state.record_run_time(self.inputs.commit_time, self.now, is_clock_verified=is_clock_verified)
            committed_deletions = list(state.pending_deletions)
            result = step(self)
            completed_deletions = self._delete_due_objects(committed_deletions)
            new_deletions = state.pending_deletions[len(committed_deletions) :]
            state.remove_deletions(completed_deletions)
            with self.report.time_stage("commit"):
                self.publisher.derive_views()
                self.publisher.commit(self.next_container_id)
        except DamageError:
            # A job that took over the lease may have deleted the missing object legitimately.
            self.lease.check_held()
            raise
        finally:
            self.lease.close()
        cleanups: list[Callable[[], object]] = [
            self.publisher.write_logs,
            partial(self.repository.store.delete, self.consumed_keys),
            partial(self._delete_due_objects, new_deletions),
        ]
        with self.report.time_stage("tidy"):
            list(self.repository.runtime.map(self._run_cleanup, cleanups))
        return result

    def _delete_due_objects(self, deletions: Sequence[PendingDeletion]) -> list[PendingDeletion]:
        """Return the completed `deletions`. A later run retries those that fail."""
        store, completed = self.repository.store, []
        for deletion in deletions:
            if deletion.is_due(self.now, self.grace_seconds):
                try:
                    store.delete(deletion.read_keys(store))
                    completed.append(deletion)
                except (ColdfoldError, OSError) as error:
                    self.report.record_problem(f"some objects that are due could not be deleted yet: {error}")
        return completed

    def _run_cleanup(self, cleanup: Callable[[], object]) -> None:
        """Report a failure without raising it: the commit is valid, and later runs repeat the cleanup."""
        try:
            cleanup()
        except (ColdfoldError, OSError) as error:
            self.report.record_problem(f"committed, but could not clean up: {error}")


def run_job[Result](
    repository: Repository,
    report: JobReport,
    step: Callable[[JobRun], Result],
    wait_seconds: float = 0.0,
    has_work: Callable[[JobInputs], bool] = lambda _: True,
    grace_seconds: float | None = None,
    *,
    accepts_clock: bool = False,
) -> Result | None:
    """Run `step` under the lease. Return its result after the commit, or None if `has_work` is false.

    Raise BusyError if another job still has the lease after `wait_seconds`.
    """

    def find_work(commit: Commit) -> JobInputs | None:
        if not accepts_clock:
            # Acquiring the lease would make this clock's time that of the newest commit.
            check_clock_against_log(repository, commit)
        inputs = load_job_inputs(repository, commit)
        if not commit.lease_owner and not has_work(inputs):
            return None
        if has_later_log(repository, inputs.state):
            # Continuing would discard what the missing commit published.
            raise NotFoundError(layout.make_commit_key(commit.number + 1))
        return inputs

    acquired = acquire_lease(repository, report.job, wait_seconds, find_work)
    return JobRun(repository, *acquired, report, grace_seconds).execute(step) if acquired else None


def record_clock_correction(repository: Repository, wait_seconds: float) -> None:
    """If the clock is behind the newest commit, publish a commit that makes it the reference."""

    def correct_times(run: JobRun) -> None:
        run.state.correct_future_times(run.now)

    if measure_clock_lag(repository, read_newest_commit(repository.store)):
        run_job(repository, JobReport("accept-clock"), correct_times, wait_seconds, accepts_clock=True)

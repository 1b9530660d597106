"""Verifies stored containers before a backup that runs its own jobs, so that it uploads lost blocks again."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from coldfold.workflows.completion import BUSY_SECONDS
from coldfold_agent import state_directory
from coldfold_agent.agent import Agent
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_storage.commits import Commit, read_at_newest_commit
from coldfold_storage.runtime import HOUR
from coldfold_storage.snapshots import Snapshot
from coldfold_storage.state import RepositoryState, read_state
lazy from coldfold.workflows.check import CheckRequest, run_check
lazy from coldfold_jobs.check.findings import CheckFindings, Inspection
lazy from coldfold_jobs.check.presence import find_mismatched_containers, invalidate_mismatched_containers
lazy from coldfold_jobs.check.selection import ScrubBudget
lazy from coldfold_jobs.engines.local import LocalEngine
lazy from coldfold_jobs.report import JobReport
lazy from coldfold_jobs.run import JobRun, run_job
lazy from coldfold_storage.tables.containers import read_containers

MAX_BYTES_PER_RUN = 4 << 30
MIN_INTERVAL_SECONDS = 20 * HOUR
"""Under a day, so that each daily backup runs the scrub even if its start time varies."""


def validate_budget(name: str, budget_usd: float) -> None:
    """Raise UsageError unless `budget_usd`, the value of the option `name`, is finite and not negative."""
    if not 0 <= budget_usd < math.inf:
        raise UsageError(f"{name} is {budget_usd}; give US dollars for 30 days, or 0 to read no data")


def scrub_if_due(agent: Agent, budget_usd: float, *, in_region: bool = False) -> None:
    """Verify the checksums of the next containers in the rotation, unless a run is recent or the budget 0."""
    if not budget_usd:
        return
    repository = agent.repository
    with _warn_on_error(agent):
        commit, state = _read_state(agent)
        if state.get_seconds_since_scrub(repository.runtime.now()) < MIN_INTERVAL_SECONDS:
            return
        containers = read_containers(repository, state.containers_table.files)
        budget = ScrubBudget(budget_usd, MAX_BYTES_PER_RUN, in_region)
        report = run_check(
            repository,
            LocalEngine(repository.runtime),
            CheckRequest("checksums", wait_seconds=BUSY_SECONDS, budget=budget),
            inspection=Inspection(commit, state, containers, CheckFindings()),
            progress=agent.progress,
        )
        for message in (*report.damage, *report.unread, *report.warnings):
            agent.progress.warn(f"warning: {message}")
        if report.damage:
            agent.progress.warn(
                f"warning: {len(report.affected):,} snapshots are damaged until a backup supplies the "
                "lost blocks; `coldfold check` lists those that remain"
            )


def verify_cached_snapshots(agent: Agent) -> None:
    """Invalidate the missing and resized containers of the snapshots whose caches a staged submit may use.

    Staging spools no block of such a snapshot while it is ready, and a stream cannot be read twice.
    """
    repository = agent.repository
    cached_ids = {
        directory.snapshot_id
        for directory in state_directory.list_snapshot_directories(agent)
        if directory.cache.exists()
    }
    if not cached_ids:
        return

    def select_cached(state: RepositoryState) -> list[Snapshot]:
        return [s for s in state.snapshots.values() if s.id in cached_ids and s.state == "ready"]

    def invalidate_unreadable_slots(run: JobRun) -> None:
        invalidate_mismatched_containers(run, LocalEngine(repository.runtime), select_cached(run.state))

    with _warn_on_error(agent):
        _, state = _read_state(agent)
        if len(find_mismatched_containers(repository, state, select_cached(state)).ids):
            report = JobReport("check")
            run_job(repository, report, invalidate_unreadable_slots, BUSY_SECONDS)
            for message in report.problems:
                agent.progress.warn(f"warning: {message}")


def _read_state(agent: Agent) -> tuple[Commit, RepositoryState]:
    store = agent.repository.store
    return read_at_newest_commit(store, lambda commit: (commit, read_state(store, commit)))


@contextmanager
def _warn_on_error(agent: Agent) -> Iterator[None]:
    """Report a failed verification as a warning: it must not prevent the backup."""
    try:
        yield
    except ColdfoldError as error:
        agent.progress.warn(f"warning: the stored containers were not verified: {error}")

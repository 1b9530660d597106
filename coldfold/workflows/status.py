"""Gathers the result of `coldfold status`: series health, pending uploads and the lease. Needs no key."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import get_args

import msgspec

from coldfold.workflows.series_status import (
    OverdueRules,
    Series,
    SeriesProblem,
    SeriesStatus,
    derive_limit_seconds,
    evaluate_series,
    join_catalogues,
)
from coldfold.workflows.snapshots import to_datetime, to_optional_datetime
from coldfold_common.errors import ColdfoldError
from coldfold_storage import layout
from coldfold_storage.agent_reports import AgentReports, read_agent_reports
from coldfold_storage.catalogue import Catalogue, read_snapshots_and_catalogues
from coldfold_storage.commits import read_newest_commit
from coldfold_storage.lease import is_lease_owner_alive, read_last_heartbeat
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import OpenPlan, Snapshot, SnapshotState


class PendingUploads(msgspec.Struct):
    """The containers that a system has yet to upload."""

    containers: int
    size_bytes: int
    """The source size of the open plans, including their uploaded containers."""
    since: datetime | None


class PendingSnapshot(msgspec.Struct):
    """An unfinished snapshot, and what it waits for."""

    id: str
    state: SnapshotState
    created: datetime
    waits_for_job: str | None
    waits_for_systems: list[str]
    """The systems that must upload containers for it, which may include its own."""
    deadline: datetime | None
    """When blocks awaited from other systems are reassigned, unless their upload stalls earlier."""
    fails_at: datetime | None = msgspec.field(name="fails")
    """When it fails, if its agent uploads nothing."""


class SystemStatus(msgspec.Struct):
    """The series, pending work and problems of one system."""

    system: str
    overdue: bool
    series: list[SeriesStatus]
    pending_uploads: PendingUploads
    pending_snapshots: list[PendingSnapshot] = msgspec.field(name="unsettled")
    snapshots: dict[SnapshotState, int]
    active_agents: list[str]
    """The ids of the agents that currently back up under this name. More than one is a warning."""
    upload_errors: dict[str, str]
    """By agent id, the category of the error of its last upload."""
    problems: list[SeriesProblem]
    """The problems that belong to none of its series."""


class LeaseStatus(msgspec.Struct):
    """The job that owns the repository's lease."""

    job: str
    host: str
    pid: int
    since: datetime
    last_heartbeat: datetime
    is_expired: bool = msgspec.field(name="lapsed")
    """Its owner has exited or stalled, so the next job takes it over."""


class RepositoryStatus(msgspec.Struct):
    """The result of `coldfold status`."""

    time: datetime
    overdue: bool
    systems: list[SystemStatus]
    ok: bool
    """True if there is no problem: every expected series has a recent, complete, restorable snapshot."""
    problems: list[SeriesProblem]
    """The problems that belong to no system."""
    lease: LeaseStatus | None


def gather_status(
    repository: Repository, rules: OverdueRules | None = None, system: str | None = None
) -> RepositoryStatus:
    """Evaluate every series, or those of `system`. `status` exits with 0 exactly if the result is `ok`."""
    # Every catalogue is read even for one system, because it may await containers of another.
    snapshots, catalogues = read_snapshots_and_catalogues(repository)
    reports, rules, now = read_agent_reports(repository), rules or OverdueRules(), repository.runtime.now()
    all_series = join_catalogues(snapshots, catalogues, reports)
    series_by_system, snapshots_by_system = defaultdict(list), defaultdict(list)
    for series in all_series:
        series_by_system[series.key.system].append(series)
    for snapshot in snapshots:
        if snapshot.forgotten_at is None:
            snapshots_by_system[snapshot.system].append(snapshot)
    names = {*series_by_system, *snapshots_by_system, *map(layout.get_system, reports.errors)}
    if system and system not in names:
        raise ColdfoldError(f"system {system} has no snapshot: see `coldfold snapshots`")
    scopes = {"", *names, *(f"{series.key.system}/{series.key.series}" for series in all_series)}
    problems = [
        SeriesProblem("unmatched_rule", f"--overdue-after names {scope}, which is no known system or series")
        for scope in rules.seconds
        if scope not in scopes
    ]
    if not snapshots_by_system and not any(series.is_expected for series in all_series):
        problems.append(SeriesProblem("empty_repository", "the repository has no snapshot"))

    by_id = {snapshot.id: snapshot for snapshot in snapshots}
    max_skew = repository.timeouts.clock_skew_seconds
    pending_index, systems = _PendingContainerIndex(catalogues), []
    for name in [system] if system else sorted(names):
        system_snapshots, system_series = snapshots_by_system[name], series_by_system[name]
        newest = system_snapshots[-1:]
        statuses = [
            evaluate_series(series, rules, now, max_skew, has_newest_snapshot=series.snapshots[-1:] == newest)
            for series in system_series
            if series.is_expected or series.snapshots
        ]
        counts = Counter(snapshot.state for snapshot in system_snapshots)
        system_status = SystemStatus(
            system=name,
            overdue=any(status.overdue for status in statuses),
            series=statuses,
            pending_uploads=_summarize_pending_uploads(catalogues.get(name, Catalogue()).plans, by_id),
            pending_snapshots=[
                _build_pending_snapshot(repository, s, pending_index)
                for s in system_snapshots
                if not s.is_terminal
            ],
            snapshots={state: counts[state] for state in get_args(SnapshotState)},
            active_agents=_list_active_agents(system_series, now),
            upload_errors={
                agent: report.upload_error
                for (owner, agent), report in reports.by_agent.items()
                if owner == name and report.upload_error
            },
            problems=list(_find_system_problems(name, system_snapshots, reports)),
        )
        if statuses or system_snapshots or system_status.problems:
            systems.append(system_status)
    has_problem = any(s.problems or any(series.problems for series in s.series) for s in systems)
    return RepositoryStatus(
        time=to_datetime(now),
        overdue=any(s.overdue for s in systems),
        systems=systems,
        ok=not (problems or has_problem),
        problems=problems,
        lease=read_lease(repository),
    )


def find_pending_snapshot(repository: Repository, snapshot_id: str) -> PendingSnapshot | None:
    """Return what a snapshot waits for, or None if it is finished or gone. Reads no agent report."""
    snapshots, catalogues = read_snapshots_and_catalogues(repository)
    for snapshot in snapshots:
        if snapshot.id == snapshot_id and snapshot.forgotten_at is None and not snapshot.is_terminal:
            return _build_pending_snapshot(repository, snapshot, _PendingContainerIndex(catalogues))
    return None


def read_lease(repository: Repository) -> LeaseStatus | None:
    """Return the lease that the newest commit records, or None if it was released."""
    commit = read_newest_commit(repository.store)
    if commit.lease_owner is None:
        return None
    return LeaseStatus(
        job=commit.job,
        host=commit.lease_owner.host,
        pid=commit.lease_owner.pid,
        since=to_datetime(commit.time),
        last_heartbeat=to_datetime(read_last_heartbeat(repository.store, commit)),
        is_expired=not is_lease_owner_alive(repository, commit, commit.lease_owner),
    )


def _list_active_agents(all_series: list[Series], now: float) -> list[str]:
    def is_active(series: Series) -> bool:
        last_seen = max(series.record.last_created, series.set_report.since if series.set_report else 0.0)
        return not series.is_retired and now <= last_seen + derive_limit_seconds(series)

    return sorted({series.key.agent for series in all_series if series.key.agent and is_active(series)})


def _find_system_problems(
    system: str, snapshots: list[Snapshot], reports: AgentReports
) -> Iterator[SeriesProblem]:
    if snapshots and (newest := snapshots[-1]).is_manifest_lost:
        yield SeriesProblem(
            "unreadable_manifest", f"its newest snapshot, {newest.id}, failed: {newest.error}"
        )
    for key, error in reports.errors.items():
        if layout.get_system(key) == system:
            yield SeriesProblem("unreadable_report", f"the sets of one of its agents are unknown: {error}")


def _summarize_pending_uploads(plans: list[OpenPlan], snapshots: Mapping[str, Snapshot]) -> PendingUploads:
    owners = (snapshots[plan.snapshot_id] for plan in plans if plan.snapshot_id in snapshots)
    return PendingUploads(
        sum(end - start for plan in plans for start, end in plan.pending),
        sum(plan.size_bytes for plan in plans),
        min((to_datetime(owner.deadline_start or owner.manifest.created) for owner in owners), default=None),
    )


class _PendingContainerIndex:
    """Maps pending container ids to the systems that must upload them."""

    def __init__(self, catalogues: Mapping[str, Catalogue]) -> None:
        self._ranges = sorted(
            (start, end, system)
            for system, catalogue in catalogues.items()
            for plan in catalogue.plans
            for start, end in plan.pending
        )

    def find_blocking_systems(self, snapshot: Snapshot) -> list[str]:
        systems: set[str] = set()
        for part in snapshot.parts:
            for start, end in part.awaited_containers:
                first = bisect_right(self._ranges, start, key=lambda entry: entry[1])
                last = bisect_right(self._ranges, end - 1, key=lambda entry: entry[0])
                systems.update(system for _, _, system in self._ranges[first:last])
        return sorted(systems)


def _build_pending_snapshot(
    repository: Repository, snapshot: Snapshot, pending_index: _PendingContainerIndex
) -> PendingSnapshot:
    blocking_systems, timeouts = pending_index.find_blocking_systems(snapshot), repository.timeouts
    deadline = fails_at = None
    if snapshot.deadline_start is not None and set(blocking_systems) - {snapshot.system}:
        deadline = snapshot.deadline_start + timeouts.deadline_seconds
    if snapshot.inactivity_start is not None and snapshot.system in blocking_systems:
        fails_at = snapshot.inactivity_start + timeouts.inactivity_seconds
    return PendingSnapshot(
        id=snapshot.id,
        state=snapshot.state,
        created=to_datetime(snapshot.manifest.created),
        waits_for_job="dedup" if snapshot.is_planning_due else None if blocking_systems else "finalize",
        waits_for_systems=blocking_systems,
        deadline=to_optional_datetime(deadline),
        fails_at=to_optional_datetime(fails_at),
    )

"""Stops monitoring series that are not expected to get another snapshot. It needs no key."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

import msgspec
from msgspec.structs import replace

from coldfold.workflows.series_status import Series, join_catalogues, join_series
from coldfold.workflows.snapshots import SnapshotRow, build_snapshot_row
from coldfold_common.errors import ColdfoldError
from coldfold_jobs.lifecycle.ingest import ingest_manifests
from coldfold_jobs.lifecycle.reconcile import reconcile_state
from coldfold_jobs.report import JobReport
from coldfold_jobs.run import JobRun, run_job
from coldfold_storage.agent_reports import read_agent_reports
from coldfold_storage.catalogue import read_snapshots_and_catalogues
from coldfold_storage.repository import Repository
from coldfold_storage.snapshots import SeriesKey


class RetiredSeries(msgspec.Struct):
    """A retired series, with its remaining snapshots."""

    system: str
    series: str
    agent: str
    released: bool
    snapshots: list[SnapshotRow]


class RetireReport(msgspec.Struct):
    """The result of `coldfold retire`."""

    retired: list[RetiredSeries]


@dataclass(frozen=True)
class SeriesPattern:
    """Selects series by glob and by agent."""

    glob: str
    """SYSTEM/SERIES, or SYSTEM for all its series."""
    agent: str | None = None
    """An agent id or its prefix. "" selects the series without an id, which 0.1.0 wrote."""

    def matches(self, key: SeriesKey) -> bool:
        system_glob, slash, series_glob = self.glob.partition("/")
        is_agent = self.agent is None or (key.agent.startswith(self.agent) if self.agent else not key.agent)
        return (
            is_agent
            and fnmatchcase(key.system, system_glob.lower())
            and (not slash or key.series == series_glob or fnmatchcase(key.series, series_glob))
        )

    def select_series(self, all_series: list[Series]) -> list[Series]:
        """Return the matching series, or raise ColdfoldError if there is none."""
        selected = [series for series in all_series if self.matches(series.key)]
        if not selected:
            of_agent = "" if self.agent is None else f" of agent {self.agent!r}"
            raise ColdfoldError(
                f"no series{of_agent} matches {self.glob!r}: `coldfold status` lists each SYSTEM and SERIES"
            )
        return selected


def retire_series(
    repository: Repository,
    pattern: SeriesPattern,
    wait_seconds: float = 0.0,
    *,
    release: bool = False,
    dry_run: bool = False,
) -> RetireReport:
    """Retire the series that match `pattern`. With `release`, their last snapshots expire at their dates."""
    reports = read_agent_reports(repository)
    # Select without the lease first, so that a mistake writes nothing.
    selected = pattern.select_series(join_catalogues(*read_snapshots_and_catalogues(repository), reports))

    def mark_retired(run: JobRun) -> None:
        ingest_manifests(run)
        reconcile_state(run)
        # Record the ingested snapshots first: recording them at the commit would undo the retirement.
        run.publisher.record_series()
        state = run.state
        selected[:] = pattern.select_series(join_series(state.series, [*state.snapshots.values()], reports))
        records = {record.key: record for record in state.series}
        for series in selected:
            set_since = series.set_report.since if series.set_report else None
            records[series.key] = replace(series.record, retired=run.now, retired_set_since=set_since)
            for snapshot in series.snapshots:
                snapshot.released |= release
                # A snapshot of 0.1.0 is stored under another key until its agent submits the next one.
                records[snapshot.series_key] = replace(records[snapshot.series_key], retired=run.now)
        state.replace_series(records.values())

    if not dry_run:
        run_job(repository, JobReport("retire"), mark_retired, wait_seconds)
    return RetireReport(
        [
            RetiredSeries(
                *series.key,
                released=release or any(snapshot.released for snapshot in series.snapshots),
                snapshots=list(map(build_snapshot_row, series.snapshots)),
            )
            for series in selected
        ]
    )

"""Joins series records, snapshots and agent reports, and evaluates the health of each series."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import inf
from typing import Literal, Self

import msgspec

from coldfold.workflows.snapshots import to_datetime, to_optional_datetime
from coldfold_common.errors import UsageError
from coldfold_common.units import parse_duration
from coldfold_storage.agent_reports import AgentReports, SetReport
from coldfold_storage.catalogue import Catalogue
from coldfold_storage.lifecycle import group_by_series, is_complete
from coldfold_storage.runtime import DAY, HOUR
from coldfold_storage.series import SeriesRecord, update_records
from coldfold_storage.snapshots import SeriesKey, Snapshot

DEFAULT_OVERDUE_SECONDS = 2 * DAY
"""A nightly backup may be late once without an alert."""
MIN_LATENCY_SECONDS = 3 * HOUR
"""A snapshot waits for the hourly `dedup`, its upload and `finalize`, and each may be late once."""
MAX_LATENCY_SECONDS = DAY
WEEK_DAY_COUNT = 7

ProblemKind = Literal[
    "overdue",
    "pending",
    "never_succeeded",
    "no_snapshots",
    "damaged",
    "partial",
    "failed",
    "incomplete",
    "omissions",
    "future",
    "empty_repository",
    "unmatched_rule",
    "unreadable_report",
    "unreadable_manifest",
]


@dataclass
class Series:
    """A series with its snapshots and the report that its agent published for it."""

    record: SeriesRecord
    snapshots: list[Snapshot] = field(default_factory=list)
    """Oldest first, without forgotten ones."""
    set_report: SetReport | None = None

    @property
    def key(self) -> SeriesKey:
        return self.record.key

    @property
    def is_retired(self) -> bool:
        is_republished = self.set_report and self.set_report.since != self.record.retired_set_since
        return self.record.retired is not None and not is_republished

    @property
    def is_expected(self) -> bool:
        """True if the series must have a recent snapshot. An implicit one needs two snapshots first."""
        record = self.record
        if self.is_retired:
            return False
        if self.set_report:
            return True
        if record.is_provisional:
            return bool(self.snapshots)
        return not record.is_implicit or record.snapshot_count > 1


def join_catalogues(
    snapshots: Sequence[Snapshot], catalogues: Mapping[str, Catalogue], reports: AgentReports
) -> list[Series]:
    """Return every series, counting the `snapshots` that no job has ingested into `catalogues` yet."""
    records = [record for catalogue in catalogues.values() for record in catalogue.series]
    recorded_ids = {snapshot.id for catalogue in catalogues.values() for snapshot in catalogue.snapshots}
    return join_series(update_records(records, snapshots, recorded_ids), snapshots, reports)


def join_series(
    records: Sequence[SeriesRecord], snapshots: Sequence[Snapshot], reports: AgentReports
) -> list[Series]:
    """Return every series that has a record or a published set, sorted by key."""
    histories = group_by_series(s for s in snapshots if s.forgotten_at is None and not s.is_manifest_lost)
    by_key = {record.key: Series(record, histories.get(record.key, [])) for record in records}
    for (system, agent), report in reports.by_agent.items():
        for name, set_report in report.sets.items():
            key = SeriesKey(system, name, agent)
            by_key.setdefault(key, Series(SeriesRecord(*key))).set_report = set_report
    _merge_anonymous_series(by_key)
    return [by_key[key] for key in sorted(by_key)]


def _merge_anonymous_series(by_key: dict[SeriesKey, Series]) -> None:
    """Treat the first agent seen in a series of 0.1.0 as its owner, as the next job will."""
    successors = defaultdict(list)
    for key, series in by_key.items():
        if key.agent and key._replace(agent="") in by_key:
            successors[key._replace(agent="")].append(series)
    for key, candidates in successors.items():
        anonymous = by_key[key]
        is_planned = any(s.state != "submitted" for series in candidates for s in series.snapshots)
        if is_planned or anonymous.set_report or not anonymous.snapshots:
            continue
        successor = min(candidates, key=_get_first_seen_order)
        successor.snapshots[:0] = by_key.pop(key).snapshots


def _get_first_seen_order(series: Series) -> tuple[bool, float]:
    if series.snapshots:
        return False, series.snapshots[0].manifest.created
    return True, series.set_report.since if series.set_report else series.record.last_created


class SeriesProblem(msgspec.Struct):
    """A reason for `status` to exit with 1."""

    kind: ProblemKind
    message: str


class SeriesStatus(msgspec.Struct, kw_only=True):
    """The health of one series, as `status` prints it."""

    series: str
    last_ready: str | None
    last_ready_created: datetime | None
    overdue_at: datetime | None = msgspec.field(name="due")
    overdue: bool
    agent: str
    expected: bool
    """False if it is retired, or implicit with only one snapshot so far."""
    retired: bool
    period_seconds: float | None
    """The period that its agent has published."""
    last_complete: str | None
    last_complete_created: datetime | None
    last_error: str | None
    last_error_since: datetime | None
    problems: list[SeriesProblem]


@dataclass(frozen=True)
class OverdueRules:
    """The limits given with --overdue-after."""

    seconds: Mapping[str, float] = field(default_factory=dict)
    """By "system/series", "system", or "" for all others."""

    @classmethod
    def parse(cls, rules: Sequence[str]) -> Self:
        """Parse rules of the form TIME, SYSTEM=TIME or SYSTEM/SERIES=TIME. TIME may be "never"."""
        seconds = {}
        for rule in rules:
            scope, _, duration = rule.rpartition("=")
            system, slash, series = scope.strip().partition("/")
            try:
                limit = inf if duration.strip().lower() == "never" else parse_duration(duration)
            except UsageError as error:
                raise UsageError(f"--overdue-after: {error}") from None
            seconds[system.lower() + slash + series] = limit
        return cls(seconds)

    def find_limit_seconds(self, system: str, series: str) -> float | None:
        """Return the limit of the narrowest rule that applies, or None."""
        scopes = (f"{system}/{series}", system, "")
        return next((self.seconds[scope] for scope in scopes if scope in self.seconds), None)


def derive_limit_seconds(series: Series) -> float:
    """Return the maximum age of the last complete snapshot, from the published period or else the history."""
    if series.set_report:
        return _add_latency(series.set_report.period_seconds)
    intervals = sorted(series.record.daily_intervals)
    if not intervals:
        return DEFAULT_OVERDUE_SECONDS
    # The longest interval may be an outage, which must not hide the next one.
    period_seconds = intervals[-2] if len(intervals) > 1 else min(intervals[0], WEEK_DAY_COUNT * DAY)
    if len(intervals) > WEEK_DAY_COUNT:
        return _add_latency(period_seconds)
    # A short history may consist of manual runs, minutes apart, which imply no schedule.
    return max(_add_latency(period_seconds), DEFAULT_OVERDUE_SECONDS)


def _add_latency(period_seconds: float) -> float:
    return period_seconds + min(max(period_seconds, MIN_LATENCY_SECONDS), MAX_LATENCY_SECONDS)


def evaluate_series(
    series: Series, rules: OverdueRules, now: float, clock_skew_seconds: float, *, has_newest_snapshot: bool
) -> SeriesStatus:
    """Return the status of `series`; `has_newest_snapshot` is whether it has its system's newest.

    A series with a single snapshot is not expected to get another. It is reported only if that snapshot is
    damaged, or is its system's newest.
    """
    snapshots, set_report = series.snapshots, series.set_report
    last_ready = next((s for s in reversed(snapshots) if s.state == "ready"), None)
    last_complete = next(filter(is_complete, reversed(snapshots)), None)
    overdue_at = _compute_overdue_time(series, last_complete, rules) if series.is_expected else inf
    problems: list[SeriesProblem] = []
    is_damaged = any(snapshot.state == "damaged" for snapshot in snapshots)
    if series.is_expected or (not series.is_retired and (has_newest_snapshot or is_damaged)):
        problems += _find_problems(series, last_complete, is_overdue=now > overdue_at)
        for snapshot in filter(None, (last_complete, *snapshots[-1:])):
            if snapshot.manifest.created > now + clock_skew_seconds:
                hours = (snapshot.manifest.created - now) / HOUR
                message = f"snapshot {snapshot.id} is dated {hours:,.0f} hours ahead: check both clocks"
                problems.append(SeriesProblem("future", message))
                break
    return SeriesStatus(
        series=series.key.series,
        last_ready=last_ready.id if last_ready else None,
        last_ready_created=_get_creation_time(last_ready),
        overdue_at=None if overdue_at == inf else to_datetime(overdue_at),
        overdue=now > overdue_at,
        agent=series.key.agent,
        expected=series.is_expected,
        retired=series.is_retired,
        period_seconds=set_report.period_seconds if set_report else None,
        last_complete=last_complete.id if last_complete else None,
        last_complete_created=_get_creation_time(last_complete),
        last_error=(set_report.error or None) if set_report else None,
        last_error_since=to_optional_datetime(set_report.error_since) if set_report else None,
        problems=problems,
    )


def _get_creation_time(snapshot: Snapshot | None) -> datetime | None:
    return to_datetime(snapshot.manifest.created) if snapshot else None


def _compute_overdue_time(series: Series, last_complete: Snapshot | None, rules: OverdueRules) -> float:
    """Return when `series` is overdue. Without a complete snapshot, it is timed from its first attempt."""
    limit_seconds = rules.find_limit_seconds(series.key.system, series.key.series)
    if limit_seconds is None:
        limit_seconds = derive_limit_seconds(series)
        if not last_complete and any(not snapshot.is_terminal for snapshot in series.snapshots):
            # A first upload sends everything, however short the period is.
            limit_seconds = max(limit_seconds, DEFAULT_OVERDUE_SECONDS)
    if last_complete or series.snapshots:
        return (last_complete or series.snapshots[0]).manifest.created + limit_seconds
    if series.set_report and not series.record.snapshot_count:
        return series.set_report.since + limit_seconds
    return series.record.last_created + limit_seconds


def _find_problems(
    series: Series, last_complete: Snapshot | None, *, is_overdue: bool
) -> Iterator[SeriesProblem]:
    finished = [snapshot for snapshot in series.snapshots if snapshot.is_terminal]
    if finished:
        yield from _find_snapshot_problems(finished[-1])
    elif series.snapshots:
        yield SeriesProblem(
            "pending", f"no snapshot is ready yet: {series.snapshots[0].id} is still in progress"
        )
    elif series.record.snapshot_count:
        yield SeriesProblem("no_snapshots", "every snapshot is gone: back it up, or run `coldfold retire`")
    elif is_overdue or (series.set_report and series.set_report.error):
        yield SeriesProblem("never_succeeded", "the set has never succeeded: see the log of `coldfold tick`")
    else:
        yield SeriesProblem("pending", "the set has no snapshot yet")
    if is_overdue:
        date = _get_creation_time(last_complete)
        detail = f"the last complete snapshot is of {date:%FT%TZ}" if date else "no snapshot is complete"
        yield SeriesProblem("overdue", f"overdue: {detail}")


def _find_snapshot_problems(snapshot: Snapshot) -> Iterator[SeriesProblem]:
    subject, state = f"its newest snapshot, {snapshot.id},", snapshot.state
    if state == "damaged" or state == "partial" or state == "failed":
        hint = f"; see `coldfold ls --omitted {snapshot.id}`" if state == "partial" else ""
        yield SeriesProblem(state, f"{subject} is {state}: {snapshot.error}{hint}")
    elif not is_complete(snapshot):
        yield SeriesProblem("incomplete", f"{subject} is incomplete: {snapshot.shortfall}")
    if omission_count := snapshot.manifest.omission_count:
        remedy = f"see `coldfold ls --omitted {snapshot.id}`"
        yield SeriesProblem("omissions", f"{subject} omits {omission_count:,} of its paths: {remedy}")

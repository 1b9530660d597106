"""The commands that report on a repository: `snapshots`, `status` and `doctor`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option
lazy from msgspec.structs import astuple

from coldfold.cli.options import Json, Location, OnlySystem, OverdueAfter, System, resolve_system_name
from coldfold.cli.output import (
    format_datetime,
    format_deadline,
    format_size,
    format_table,
    print_result,
    warn,
)
from coldfold_common.errors import ColdfoldError
lazy from coldfold.workflows.doctor import run_doctor
lazy from coldfold.workflows.metrics import collect_status_metrics, write_textfile
lazy from coldfold.workflows.series_status import OverdueRules, SeriesStatus
lazy from coldfold.workflows.snapshots import SnapshotRow, build_snapshot_row
lazy from coldfold.workflows.status import RepositoryStatus, SystemStatus, gather_status
lazy from coldfold_storage.catalogue import list_snapshots
lazy from coldfold_storage.layout import normalize_system_name
lazy from coldfold_storage.repository import open_repository
lazy from coldfold_storage.runtime import Runtime
lazy from coldfold_storage.timeouts import Timeouts


def handle_snapshots(
    location: Location,
    system: OnlySystem = None,
    series: Annotated[str | None, Option(metavar="NAME", help="Only this series.")] = None,
    tags: Annotated[
        list[str] | None, Option("--tag", metavar="TAG", help="Only snapshots with every given tag.")
    ] = None,
    forgotten: Annotated[bool, Option("--forgotten", help="Include forgotten snapshots.")] = False,
    as_json: Json = False,
) -> None:
    """List every system's snapshots, oldest first. Needs no passphrase.

    Example: coldfold snapshots --system db1 --tag nightly
    """
    system_name = None if system is None else normalize_system_name(system)
    rows = [
        build_snapshot_row(snapshot)
        for snapshot in list_snapshots(open_repository(location), system_name, forgotten=forgotten)
        if series in (None, snapshot.manifest.series) and set(tags or ()) <= set(snapshot.manifest.tags)
    ]
    if rows or as_json:
        header = ("ID", "CREATED", "SYSTEM", "SERIES", "STATE", "FILES", "SIZE", "EXPIRES", "TAGS", "NOTE")
        print_result(rows, format_table(header, map(_format_cells, rows), ("FILES", "SIZE")), as_json=as_json)
    else:
        warn("no snapshots")


def _format_cells(row: SnapshotRow) -> tuple[str, ...]:
    notes = (
        "forgotten" if row.forgotten else "",
        "held" if row.held else "",
        f"{row.omission_count:,} not saved" if row.omission_count else "",
        f"incomplete: {row.shortfall}" if row.shortfall else "",
        row.error,
    )
    return (
        row.id,
        format_datetime(row.created),
        row.system,
        row.series,
        row.state,
        f"{row.file_count:,}",
        format_size(row.size_bytes),
        row.expires.date().isoformat() if row.expires else "never",
        ",".join(row.tags),
        "; ".join(filter(None, notes)),
    )


def handle_status(
    location: Location,
    system: OnlySystem = None,
    overdue_after: OverdueAfter = None,
    prometheus: Annotated[
        Path | None, Option(metavar="FILE", help="Also write metrics for node_exporter's textfile collector.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show each series' last complete snapshot and the pending uploads. Needs no passphrase.

    Exits with 0 only if every expected series has a recent, complete, restorable snapshot.
    A series is expected until `coldfold retire`.

    Example: coldfold status --overdue-after db1=26h --overdue-after laptop/home=2w
    """
    rules = OverdueRules.parse(overdue_after or ())
    repository = open_repository(location)
    status = gather_status(repository, rules, None if system is None else normalize_system_name(system))
    if prometheus:
        write_textfile(prometheus, collect_status_metrics(status))
    print_result(status, _format_status(status, repository.timeouts), as_json=as_json)
    if not status.ok:
        problems = [problem.message for problem in status.problems] + list(_summarize_problems(status))
        raise ColdfoldError("; ".join(problems))


def _summarize_problems(status: RepositoryStatus) -> Iterator[str]:
    """Yield each kind of problem with the names of the systems and series that have it."""
    names_by_kind: dict[str, list[str]] = defaultdict(list)
    for system in status.systems:
        for problem in system.problems:
            names_by_kind[problem.kind].append(system.system)
        for series in system.series:
            for problem in series.problems:
                names_by_kind[problem.kind].append(f"{system.system}/{_format_series_name(system, series)}")
    for kind, names in names_by_kind.items():
        yield f"{kind.replace('_', ' ')}: {', '.join(names)}"


def _format_series_name(system: SystemStatus, series: SeriesStatus) -> str:
    if all(other.agent in ("", series.agent) for other in system.series) or not series.agent:
        return series.series
    return f"{series.series} (agent {series.agent})"


def _format_result(series: SeriesStatus) -> str:
    if series.problems:
        return ", ".join(problem.kind.replace("_", " ").upper() for problem in series.problems)
    return "ok" if series.expected else "retired" if series.retired else "single snapshot"


def _format_status(status: RepositoryStatus, timeouts: Timeouts) -> Iterator[str]:
    rows = [
        (
            system.system,
            _format_series_name(system, series),
            series.last_complete or "none",
            format_datetime(series.last_complete_created),
            format_datetime(series.overdue_at),
            _format_result(series),
        )
        for system in status.systems
        for series in system.series
    ]
    if rows:
        yield from format_table(
            ("SYSTEM", "SERIES", "LAST COMPLETE", "CREATED", "OVERDUE AT", "STATUS"), rows
        )
    for system in status.systems:
        for series in system.series:
            name = f"{system.system}/{_format_series_name(system, series)}"
            yield from (f"{name}: {problem.message}" for problem in series.problems)
            if series.last_error and series.expected:
                yield f"{name}: failing since {format_datetime(series.last_error_since)}: {series.last_error}"
        yield from (f"{system.system}: {line}" for line in _iter_system_notes(system, timeouts))
    if lease := status.lease:
        expiry = "; it has expired, and the next job takes it over" if lease.is_expired else ""
        yield (
            f"lease: {lease.job} on {lease.host} (process {lease.pid}) since {format_datetime(lease.since)}, "
            f"last heartbeat {format_datetime(lease.last_heartbeat)}{expiry}"
        )


def _iter_system_notes(system: SystemStatus, timeouts: Timeouts) -> Iterator[str]:
    yield from (problem.message for problem in system.problems)
    if len(system.active_agents) > 1:
        yield (
            f"warning: {len(system.active_agents)} agents use this name ({', '.join(system.active_agents)}): "
            "give each its own --system, or run `coldfold retire SYSTEM --agent ID` for a replaced one"
        )
    for agent, error in system.upload_errors.items():
        yield f"the last upload{f' of agent {agent}' if agent else ''} failed: {error}"
    pending = system.pending_uploads
    if pending.containers:
        yield (
            f"{pending.containers:,} containers to upload (up to {format_size(pending.size_bytes)} to read), "
            f"planned {format_datetime(pending.since)}"
        )
    for snapshot in system.pending_snapshots:
        awaited = [f"`coldfold upload` on {name}" for name in snapshot.waits_for_systems]
        awaited += [f"`coldfold {snapshot.waits_for_job}`"] if snapshot.waits_for_job else []
        text = f"snapshot {snapshot.id} waits for {' and '.join(awaited)}"
        if snapshot.deadline:
            text += f"; {format_deadline(snapshot.deadline, timeouts)}"
        if snapshot.fails_at:
            text += f"; it fails if its agent uploads nothing by {format_datetime(snapshot.fails_at)}"
        yield text
    for state, count in system.snapshots.items():
        if count and state in ("partial", "damaged", "failed"):
            yield f"{state} snapshots: {count:,}"


def handle_doctor(location: Location, system: System = None, as_json: Json = False) -> None:
    """Check credentials, create-only writes, classes, the clock and the bucket's settings.

    Needs no passphrase, and writes a few bytes under probes/ and agents/. Exits with 1 if a check fails.

    Example: coldfold doctor -r s3://backups/office
    """
    findings = run_doctor(location, resolve_system_name(system), Runtime())
    table = format_table(("CHECK", "RESULT", "DETAIL"), map(astuple, findings))
    print_result(findings, table, as_json=as_json)
    if failed_checks := dict.fromkeys(finding.check for finding in findings if finding.result == "failed"):
        raise ColdfoldError(f"failed: {', '.join(failed_checks)}")

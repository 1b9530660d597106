"""The commands that change how long snapshots are kept: `forget`, `expire`, `hold` and `retire`."""

import os
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from coldfold.cli.options import (
    DEFAULT_WAIT,
    DryRun,
    JobOptions,
    Json,
    Location,
    WaitBusy,
    resolve_system_name,
)
from coldfold.cli.output import (
    format_datetime,
    format_table,
    print_result,
    warn,
)
from coldfold_common.errors import UsageError
lazy from coldfold.workflows.retention import (
    ForgetReport,
    KeepPolicy,
    expire_selected,
    forget_selected,
    make_filter_selector,
    make_name_selector,
)
lazy from coldfold.workflows.retire import RetiredSeries, SeriesPattern, retire_series
lazy from coldfold.workflows.snapshots import SnapshotRow, build_snapshot_row
lazy from coldfold_common.units import parse_duration
lazy from coldfold_jobs.retention import CANCELLED, set_hold, undo_forget
lazy from coldfold_placement.retention import RetentionCalendar
lazy from coldfold_storage.repository import open_repository
lazy from coldfold_storage.runtime import DAY

SnapshotNames = Annotated[
    list[str] | None, Argument(metavar="SNAPSHOT", help="Ids, id prefixes, or 'latest'.")
]
SNAPSHOT_COLUMNS = ("ID", "SYSTEM", "SERIES", "CREATED", "EXPIRES")
OwnerSystem = Annotated[
    str | None,
    Option(
        "--system",
        metavar="NAME",
        help="Only this system's snapshots. Default: this system, or any for an id.",
    ),
]


def _resolve_owner_system(system: OwnerSystem) -> str:
    """Return the system that "latest" and the filters refer to: --system, COLDFOLD_SYSTEM or the host."""
    return resolve_system_name((os.environ.get("COLDFOLD_SYSTEM") or None) if system is None else system)


def _format_snapshot_cells(row: SnapshotRow) -> tuple[str, ...]:
    """Return the cells of `row` under SNAPSHOT_COLUMNS."""
    return row.id, row.system, row.series, format_datetime(row.created), format_datetime(row.expires, "never")


def _make_keep_option(period: str) -> object:
    return Option(f"--keep-{period}", min=0, metavar="N", help=f"Keep the newest N {period} snapshots.")


def handle_forget(
    job: JobOptions,
    names: SnapshotNames = None,
    last: Annotated[int | None, Option("--keep-last", min=0, metavar="N", help="Keep the newest N.")] = None,
    daily: Annotated[int | None, _make_keep_option("daily")] = None,
    weekly: Annotated[int | None, _make_keep_option("weekly")] = None,
    monthly: Annotated[int | None, _make_keep_option("monthly")] = None,
    yearly: Annotated[int | None, _make_keep_option("yearly")] = None,
    within: Annotated[
        str | None, Option("--keep-within", metavar="TIME", help="Keep all within TIME of the newest.")
    ] = None,
    system: OwnerSystem = None,
    all_systems: Annotated[bool, Option("--all-systems", help="Apply the policy to every system.")] = False,
    series: Annotated[str | None, Option(metavar="NAME", help="Only this series.")] = None,
    tags: Annotated[
        list[str] | None,
        Option("--tag", metavar="TAG", help="Apply the policy only to snapshots with this tag."),
    ] = None,
    undo: Annotated[bool, Option("--undo", help="Undo the forgetting of SNAPSHOT.")] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Forget snapshots by id or by policy. `gc` frees their space once the undo period is over.

    Example: coldfold forget --keep-daily 7 --keep-weekly 4 --dry-run
    """
    has_policy = any(rule is not None for rule in (last, daily, weekly, monthly, yearly, within))
    if bool(names) == has_policy:
        raise UsageError("give either snapshots or --keep rules, such as --keep-last 7")
    if names and (all_systems or tags):
        raise UsageError("--all-systems and --tag go with --keep rules, not with snapshots")
    if all_systems and system is not None:
        raise UsageError("give --system or --all-systems, not both")
    if undo and (has_policy or dry_run):
        raise UsageError("--undo takes only snapshots: see `coldfold snapshots --forgotten`")
    owner = _resolve_owner_system(system)
    selector = make_name_selector(names or [], owner, series=series, only_system=system is not None)
    repository, wait_seconds = job.open_repository(dry_run=dry_run)
    undo_seconds = repository.timeouts.undo_seconds
    if has_policy:
        selector = KeepPolicy(
            calendar=RetentionCalendar(daily or 0, weekly or 0, monthly or 0, yearly or 0),
            last=last or 0,
            within_seconds=parse_duration(within or "0"),
            select_candidates=make_filter_selector(None if all_systems else owner, series, tags or []),
            expiry_horizon=repository.runtime.now() + undo_seconds,
        )
    if undo:
        rows = list(map(build_snapshot_row, undo_forget(repository, selector, wait_seconds)))
        for row in rows:
            if row.expires and row.expires.timestamp() <= repository.runtime.now() and not row.held:
                warn(f"warning: {row.id} is past its expiry: extend it with `coldfold expire`")
        text = f"brought back {', '.join(row.id for row in rows)}"
        return print_result({"restored": rows}, text, as_json=as_json)

    result = forget_selected(repository, selector, wait_seconds, dry_run=dry_run)
    for name in result.emptied_series:
        warn(f"warning: series {name} {'would have' if dry_run else 'has'} no complete snapshot left")
    if result.expiring and not as_json:
        warn(f"warning: {len(result.expiring):,} that the policy covers expire soon: see `coldfold expire`")
    remedy = f"`coldfold forget --undo ID` brings one back within {undo_seconds / DAY:g} days"
    is_changed = result.forgotten and not dry_run
    summary = f"forgot {len(result.forgotten)}; {remedy}" if is_changed else "nothing was changed"
    return print_result(result, [*_format_actions(result), summary], as_json=as_json)


def _format_actions(report: ForgetReport) -> Iterator[str]:
    actions = []
    for row in report.forgotten:
        is_cancelled = row.state in ("submitted", "uploading") or row.error == CANCELLED
        actions.append((row, "forget (cancels its upload)" if is_cancelled else "forget"))
    actions += ((kept.snapshot, f"keep ({', '.join(kept.reasons)})") for kept in report.kept)
    actions += ((expiring.snapshot, "expires") for expiring in report.expiring)
    actions.sort(key=lambda action: (action[0].system, action[0].series, action[0].created))
    rows = ((*_format_snapshot_cells(row), text) for row, text in actions)
    return format_table((*SNAPSHOT_COLUMNS, "ACTION"), rows)


def handle_expire(
    location: Location,
    keep: Annotated[
        str,
        Option(
            metavar="RULE", help="A time from each snapshot's creation, a date, a calendar, or 'forever'."
        ),
    ],
    names: SnapshotNames = None,
    series: Annotated[
        str | None, Option(metavar="NAME", help="Without SNAPSHOT: every snapshot of this series.")
    ] = None,
    system: OwnerSystem = None,
    dry_run: DryRun = False,
    wait_busy: WaitBusy = DEFAULT_WAIT,
    as_json: Json = False,
) -> None:
    """Change when snapshots expire, by id or for a series. Needs no passphrase.

    \b
    Examples:
      coldfold expire 3fa9c2 --keep 5y
      coldfold expire --series home --keep daily=7,weekly=4 --dry-run
    """
    owner = _resolve_owner_system(system)
    if names:
        selector = make_name_selector(names, owner, series=series, only_system=system is not None)
    elif series:
        selector = make_filter_selector(owner, series)
    else:
        raise UsageError("give snapshots, or --series NAME")
    rows = expire_selected(
        open_repository(location), selector, keep, parse_duration(wait_busy), dry_run=dry_run
    )
    table = format_table(SNAPSHOT_COLUMNS, map(_format_snapshot_cells, rows))
    summary = "dry run: nothing was changed" if dry_run else f"changed the expiry of {len(rows):,}"
    print_result({"snapshots": rows, "dry_run": dry_run}, [*table, summary], as_json=as_json)


def handle_hold(
    location: Location,
    names: Annotated[list[str], Argument(metavar="SNAPSHOT", help="Ids, id prefixes, or 'latest'.")],
    release: Annotated[bool, Option("--release", help="Release the hold.")] = False,
    series: Annotated[str | None, Option(metavar="NAME", help="Take 'latest' from this series only.")] = None,
    system: OwnerSystem = None,
    wait_busy: WaitBusy = DEFAULT_WAIT,
    as_json: Json = False,
) -> None:
    """Keep snapshots from expiring or being forgotten. 'latest' is the newest complete one of each series.

    Example: coldfold hold 3fa9c2
    """
    owner, wait_seconds = _resolve_owner_system(system), parse_duration(wait_busy)
    selector = make_name_selector(
        names, owner, series=series, only_system=system is not None, each_latest=True
    )
    snapshots = set_hold(open_repository(location), selector, wait_seconds, held=not release)
    text = f"{'released' if release else 'holding'} {', '.join(snapshot.id for snapshot in snapshots)}"
    print_result({"snapshots": list(map(build_snapshot_row, snapshots))}, text, as_json=as_json)


def handle_retire(
    location: Location,
    pattern: Annotated[
        str, Argument(metavar="PATTERN", help="A glob on SYSTEM/SERIES, or on SYSTEM for all its series.")
    ],
    agent: Annotated[
        str | None, Option(metavar="ID", help="Only this agent's series: its id or an id prefix.")
    ] = None,
    release: Annotated[
        bool, Option("--release", help="Also let the last snapshot expire at its date, if it has one.")
    ] = False,
    wait_busy: WaitBusy = DEFAULT_WAIT,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Stop monitoring a series in `status`, until its next snapshot. Needs no passphrase.

    \b
    Examples:
      coldfold retire nas/photos
      coldfold retire 'web-*' --release --dry-run
      coldfold retire nas --agent 3fa9c2
    """
    repository, selection = open_repository(location), SeriesPattern(pattern, agent)
    report = retire_series(repository, selection, parse_duration(wait_busy), release=release, dry_run=dry_run)
    lines = []
    for series in report.retired:
        name = f"{series.system}/{series.series}" + (f" (agent {series.agent})" if series.agent else "")
        lines.append(f"{'would retire' if dry_run else 'retired'} {name}: {_describe_snapshots(series)}")
    print_result(report, lines, as_json=as_json)


def _describe_snapshots(series: RetiredSeries) -> str:
    if not series.snapshots:
        return "it has no snapshot"
    if not series.released:
        return "its last snapshot stays; --release lets it expire"
    dates = [row.expires for row in series.snapshots if row.expires and not row.held]
    if kept_count := len(series.snapshots) - len(dates):
        return f"{kept_count:,} of its snapshots are held or have no expiry date, and stay until forgotten"
    return f"`coldfold gc` drops the last of its snapshots from {format_datetime(max(dates))}"

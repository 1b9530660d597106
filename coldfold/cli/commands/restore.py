"""The commands that read file data: `restore` and `cat`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from coldfold.cli.agent_options import ReaderOptions
from coldfold.cli.options import DryRun, InRegion, Json, LimitDownload, SnapshotName
from coldfold.cli.output import (
    format_cost,
    format_size,
    format_timestamp,
    merge_fields,
    print_json,
    print_line,
    warn,
)
from coldfold.workflows.exit_codes import get_restore_exit_code
from coldfold_common.errors import UsageError
lazy from coldfold.workflows.snapshots import find_snapshot_to_restore
lazy from coldfold_agent.restore.request import RestoreReport, RestoreRequest
lazy from coldfold_agent.restore.restore import restore_snapshot
lazy from coldfold_agent.restore.stream import stream_file
lazy from coldfold_agent.selection import parse_listing_path
lazy from coldfold_common.units import parse_size
lazy from coldfold_storage.store.metered import StoreUsage


def handle_restore(
    snapshot_name: SnapshotName,
    read_options: ReaderOptions,
    target: Annotated[str, Option("--target", "-t", metavar="DIR", help="Restore /a/b to DIR/a/b.")],
    include: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Only these paths. A leading / matches only at the root. Repeatable."),
    ] = None,
    exclude: Annotated[list[str] | None, Option(metavar="GLOB", help="Skip these paths. Repeatable.")] = None,
    reuse: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Copy blocks from files in DIR instead of downloading. Repeatable."),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace existing files that differ.")] = False,
    in_region: InRegion = False,
    dry_run: DryRun = False,
    limit_download: LimitDownload = None,
    as_json: Json = False,
) -> None:
    """Restore a snapshot, a directory or one file. Run it again to resume.

    Example: coldfold restore latest --target /srv/restored --include /etc --dry-run
    """
    if not target:
        raise UsageError("--target is empty: name a directory")
    with read_options.open_agent("coldfold_agent.restore.restore", limit_download=limit_download) as agent:
        request = RestoreRequest(
            target=Path(target).expanduser(),
            include=include or (),
            exclude=exclude or (),
            reuse=reuse or (),
            overwrite=overwrite,
            dry_run=dry_run,
            egress=not in_region,
        )
        snapshot, skipped = find_snapshot_to_restore(agent, snapshot_name, read_options.series)
        report = restore_snapshot(agent, snapshot, request, usage_baseline=StoreUsage())
    series, created = snapshot.manifest.series, format_timestamp(snapshot.manifest.created)
    if as_json:
        print_json(merge_fields(report, {"series": series, "created": created, "passed_over": skipped}))
    else:
        _print_report(report, series, created)
    raise Exit(get_restore_exit_code(report))


def _print_report(report: RestoreReport, series: str, created: str) -> None:
    for omitted in report.omitted:
        warn(f"not restored: {omitted.path}: {omitted.reason}")
    for error in report.permission_errors:
        warn(f"permissions not restored: {error.path}: {error.reason}")
    for line in report.notes:
        warn(f"note: {line}")
    restored, downloaded = (
        ("would restore", "would download") if report.dry_run else ("restored", "downloaded")
    )
    print_line(
        f"{restored} {report.files:,} files ({format_size(report.size_bytes)}) from snapshot "
        f"{report.snapshot} (series {series}, created {created})"
        + (f"; {report.unchanged_files:,} were already there" if report.unchanged_files else "")
        + (f"; {len(report.omitted):,} not restored" if report.omitted else "")
        + (f"; {len(report.permission_errors):,} with permission errors" if report.permission_errors else "")
    )
    print_line(
        f"{downloaded} {format_size(report.downloaded_bytes)} in {report.requests:,} requests, "
        f"for {format_cost(report.cost_usd)}; {format_size(report.reused_bytes)} needed no download"
    )
    if report.damage:
        warn("the repository is damaged: `coldfold check --read-data` shows what is affected")


def handle_cat(
    snapshot_name: SnapshotName,
    path: Annotated[str, Argument(metavar="PATH", help="As `coldfold ls` shows it.")],
    read_options: ReaderOptions,
    offset: Annotated[str, Option(metavar="SIZE", help="Start at this byte.")] = "0",
    length: Annotated[str | None, Option(metavar="SIZE", help="Stop after this many bytes.")] = None,
    in_region: InRegion = False,
    limit_download: LimitDownload = None,
    as_json: Annotated[
        bool, Option("--json", help="Print errors as JSON. The content is unchanged.")
    ] = False,
) -> None:
    """Write one file of a snapshot, or part of it, to standard output.

    Example: coldfold cat latest /base.tar | tar -x
    """
    start, count = parse_size(offset), None if length is None else parse_size(length)
    with read_options.open_agent("coldfold_agent.restore.stream", limit_download=limit_download) as agent:
        snapshot, _ = find_snapshot_to_restore(agent, snapshot_name, read_options.series)
        if not sys.stdout.isatty():
            agent.progress.begin_step("Reading")
        # Use a separate buffer, because PYTHONUNBUFFERED would allow short writes.
        with open(sys.stdout.fileno(), "wb", closefd=False) as output:
            stream_file(
                agent, snapshot, parse_listing_path(path), output.write, start, count, egress=not in_region
            )

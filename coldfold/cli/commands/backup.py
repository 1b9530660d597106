"""The commands that make snapshots: `backup`, `submit`, `upload` and `tick`."""

from collections.abc import Iterator
from math import inf
from os import environ
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from coldfold.cli.agent_options import SourceOptions, WriterOptions
from coldfold.cli.options import AcceptClock, DryRun, JobsInRegion, Json
from coldfold.cli.output import (
    format_count,
    format_deadline,
    format_size,
    merge_fields,
    print_json,
    print_line,
    print_result,
)
from coldfold.workflows.exit_codes import get_backup_exit_code, get_submit_exit_code, get_upload_exit_code
from coldfold_common.errors import UsageError
from coldfold_common.units import parse_duration
lazy from coldfold.cli.unlock import open_agent
lazy from coldfold.workflows.backup import run_backup
lazy from coldfold.workflows.backup_sets import load_settings, resolve_config_path
lazy from coldfold.workflows.completion import (
    BUSY_SECONDS,
    SnapshotResult,
    complete_with_remote_jobs,
    get_snapshot_result,
)
lazy from coldfold.workflows.tick import TickReport, TickRunner
lazy from coldfold.workflows.verification import scrub_if_due, validate_budget
lazy from coldfold_agent.agent import Agent
lazy from coldfold_agent.progress import MAX_REPORTED_PATHS
lazy from coldfold_agent.submit.request import SubmitRequest
lazy from coldfold_agent.submit.snapshot_writer import SubmitTotals
lazy from coldfold_agent.submit.submit import preview_submit, submit_snapshot
lazy from coldfold_agent.upload.upload import UploadReport, upload_containers
lazy from coldfold_jobs.run import record_clock_correction
lazy from coldfold_storage.timeouts import Timeouts

_OVERRIDE_HELP = "Overrides --config and the environment."


def handle_backup(
    sources: SourceOptions,
    write_options: WriterOptions,
    idle_timeout: Annotated[
        str, Option("--patience", metavar="TIME", help="Upload shared blocks that stall this long.")
    ] = "1min",
    verify_budget: Annotated[
        float,
        Option(
            metavar="USD",
            envvar="COLDFOLD_VERIFY_BUDGET",
            help="Spend at most USD in 30 days on a daily check of stored checksums. 0 disables it.",
        ),
    ] = 1.0,
    in_region: JobsInRegion = False,
    accept_clock: AcceptClock = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Back up paths or a stream. Runs submit, dedup, upload and finalize.

    \b
    Examples:
      coldfold backup /home /etc --keep daily=7,weekly=4,monthly=12
      coldfold backup --stdin-filename base.tar --stdin-from-command -- pg_basebackup -D - -Ft -X fetch
    """
    idle_timeout_seconds = parse_duration(idle_timeout)
    with write_options.open_agent() as agent:
        validate_budget("--verify-budget", verify_budget)
        request = sources.to_request()
        if dry_run:
            raise Exit(get_submit_exit_code(print_preview(agent, request, as_json)))
        request.validate(agent.repository.runtime.now())
        if accept_clock:
            record_clock_correction(agent.repository, BUSY_SECONDS)
        scrub_if_due(agent, verify_budget, in_region=in_region)
        result = run_backup(agent, request, idle_timeout_seconds)
    upload_fields = {"uploaded": result.uploaded, "tries": result.attempt_count}
    document = merge_fields(result.snapshot, {"system": agent.system}, result.totals, upload_fields)
    state = format_snapshot_result(result.snapshot, agent.repository.timeouts)
    lines = [format_totals(result.totals), format_upload_report(result.uploaded), state]
    print_result(document, lines, as_json=as_json)
    raise Exit(get_backup_exit_code(result))


def handle_submit(
    sources: SourceOptions, write_options: WriterOptions, dry_run: DryRun = False, as_json: Json = False
) -> None:
    """Send a snapshot's fingerprints and listing. After `dedup`, `upload` sends the blocks that are new.

    \b
    Examples:
      coldfold submit /srv /etc --keep 30d --exclude '*.tmp'
      coldfold submit --stdin-filename db.sql --stdin-from-command -- pg_dumpall
    """
    with write_options.open_agent() as agent:
        if dry_run:
            raise Exit(get_submit_exit_code(print_preview(agent, sources.to_request(), as_json)))
        submitted = submit_snapshot(agent, sources.to_request(is_upload_deferred=True))
    snapshot = SnapshotResult(submitted.manifest.id, "submitted", waits_for_job="dedup")
    text = f"Submitted snapshot {snapshot.id}: {format_totals(submitted.totals)}"
    print_result(merge_fields(snapshot, {"system": agent.system}, submitted.totals), text, as_json=as_json)
    raise Exit(get_submit_exit_code(submitted.totals))


def handle_upload(
    write_options: WriterOptions,
    wait: Annotated[
        bool, Option("--wait", help="Keep running until this system's snapshots are finished.")
    ] = False,
    timeout: Annotated[
        str | None, Option(metavar="TIME", help="Stop waiting after this long, with exit code 3.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Upload the blocks that `dedup` assigned to this system. Run it again to resume.

    \b
    Examples:
      coldfold upload --limit-upload 20MiB
      coldfold upload --wait --timeout 6h
    """
    timeout_seconds = inf if timeout is None else parse_duration(timeout)
    with write_options.open_agent() as agent:
        uploaded, results = UploadReport(), []
        if wait or timeout:
            snapshots = complete_with_remote_jobs(agent, uploaded, timeout_seconds)
            results = [get_snapshot_result(agent, snapshot) for snapshot in snapshots]
        else:
            upload_containers(agent, uploaded=uploaded)
    lines = [format_upload_report(uploaded)]
    lines += (format_snapshot_result(result, agent.repository.timeouts) for result in results)
    print_result(merge_fields(uploaded, {"snapshots": results}), lines, as_json=as_json)
    raise Exit(get_upload_exit_code(uploaded, results))


def handle_tick(
    sets: Annotated[
        list[str] | None, Argument(metavar="SET", help="Backup sets to run. Default: all.")
    ] = None,
    config: Annotated[
        Path, Option("--config", "-c", envvar="COLDFOLD_CONFIG", metavar="FILE", help="The configuration.")
    ] = Path("/etc/coldfold/backup.toml"),
    now: Annotated[bool, Option("--now", help="Back the sets up even if they are not due.")] = False,
    location: Annotated[
        str | None, Option("-r", "--repository", metavar="LOCATION", help=_OVERRIDE_HELP)
    ] = None,
    system: Annotated[str | None, Option(metavar="NAME", help=_OVERRIDE_HELP)] = None,
    password_file: Annotated[Path | None, Option(metavar="FILE", help=_OVERRIDE_HELP)] = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Upload pending blocks and submit the backup sets that are due. Run it every few minutes.

    \b
    Examples:
      coldfold tick --config /etc/coldfold/backup.toml
      coldfold tick --now home
    """
    settings = load_settings(config)
    location = location or settings.resolve_location(config) or environ.get("COLDFOLD_REPOSITORY")
    if not location:
        raise UsageError(f"no repository: set `repository` in {config}")
    if settings.password_file and not password_file:
        password_file = resolve_config_path(config, settings.password_file)
    with open_agent(
        location,
        system or settings.system or environ.get("COLDFOLD_SYSTEM") or None,
        password_file or (Path(variable) if (variable := environ.get("COLDFOLD_PASSWORD_FILE")) else None),
        limit_upload=settings.limit_upload,
        limit_download=settings.limit_download,
    ) as agent:
        report = TickRunner(agent, settings, config).run(sets or (), ignore_schedule=now, dry_run=dry_run)
    print_result(report, format_tick_lines(report, agent.repository.timeouts), as_json=as_json)
    raise Exit(report.exit_code)


def format_totals(totals: SubmitTotals, read: str = "read") -> str:
    """Describe what a submit saved; `read` is the verb for the files that it read."""
    text = (
        f"{format_count(totals.file_count, 'file')}, {format_size(totals.size_bytes)}; "
        f"{read} {format_count(totals.files_read, 'file')}, {format_size(totals.bytes_read)}"
    )
    text += f"; {format_count(totals.omission_count, 'path')} not saved" if totals.omission_count else ""
    return text + ("; incomplete" if totals.shortfall else "")


def format_upload_report(uploaded: UploadReport) -> str:
    """Describe what an upload stored, resumed and could not read."""
    parts = [
        f"Uploaded {format_count(uploaded.blocks, 'new block')} in "
        f"{format_count(uploaded.containers, 'container')}, {format_size(uploaded.stored_bytes)} as stored"
        if uploaded.containers
        else "Nothing new to upload"
    ]
    if uploaded.resumed_containers:
        parts.append(f"{format_count(uploaded.resumed_containers, 'container')} from an earlier run")
    if invalid_count := uploaded.invalid_slot_count:
        parts.append(f"{format_count(invalid_count, 'block')} changed or vanished before the upload")
    return "; ".join(parts)


def print_preview(agent: Agent, request: SubmitRequest, as_json: bool) -> SubmitTotals:
    """Print each path that `request` would save, and return the totals. Nothing is written."""
    paths: list[dict[str, object]] = []
    if as_json:
        totals = preview_submit(agent, request, lambda path, read: paths.append({"path": path, "read": read}))
        print_json(merge_fields(totals, {"paths": paths}))
    else:
        totals = preview_submit(
            agent, request, lambda path, read: print_line(f"{'read' if read else 'save'}  {path}")
        )
        print_line(f"Would save {format_totals(totals, 'would read')}")
    return totals


def format_snapshot_result(result: SnapshotResult, timeouts: Timeouts) -> str:
    """Describe the snapshot's state, with its cause or with what the snapshot waits for."""
    text = f"Snapshot {result.id} is {result.state}"
    if result.lost_paths:
        qualifier = "at least " if len(result.lost_paths) >= MAX_REPORTED_PATHS else ""
        text += f": {qualifier}{format_count(len(result.lost_paths), 'file')} changed before the upload"
    elif result.error:
        text += f": {result.error}"
    if result.state == "partial":
        text += f"; see `coldfold ls --omitted {result.id}`"
    if result.waits_for_job:
        text += f"; it waits for `coldfold {result.waits_for_job}`"
    if result.waits_for_systems:
        text += f"; it waits for blocks from {', '.join(result.waits_for_systems)}"
    if result.deadline:
        text += f"; {format_deadline(result.deadline, timeouts)}"
    return text


def format_tick_lines(report: TickReport, timeouts: Timeouts) -> Iterator[str]:
    """Yield one line for the upload and one for each backup set."""
    yield format_upload_report(report.uploaded)
    for result in report.sets:
        text = f"{result.set}: {format_totals(result.totals) if result.totals else result.action}"
        yield f"{text}. {format_snapshot_result(result.snapshot, timeouts)}" if result.snapshot else text

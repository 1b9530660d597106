"""The commands that find and repair damage: `check` and `repair`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Exit, Option

from coldfold.cli.options import (
    DEFAULT_WAIT,
    DryRun,
    EngineName,
    JobsInRegion,
    Json,
    Location,
    Master,
    PasswordFile,
    WaitBusy,
)
from coldfold.cli.output import format_cost, format_size, print_json, print_line, warn
from coldfold.workflows.exit_codes import get_check_exit_code, get_job_exit_code
lazy from coldfold.cli.progress import show_progress
lazy from coldfold.cli.unlock import read_passphrase
lazy from coldfold.workflows.check import CheckReport, CheckRequest, KeyLoader, run_check
lazy from coldfold.workflows.jobs import open_engine, store_report
lazy from coldfold.workflows.repair import open_damaged_repository, repair_repository
lazy from coldfold.workflows.verification import validate_budget
lazy from coldfold_agent.environment import get_passphrase_variable
lazy from coldfold_agent.keys.unlocked import UnlockedKeys
lazy from coldfold_common.errors import ColdfoldError, UsageError
lazy from coldfold_common.units import parse_duration, parse_size
lazy from coldfold_jobs.check.selection import DataSubset, ReadCost, ScrubBudget
lazy from coldfold_jobs.repair.repair import RepairReport
lazy from coldfold_storage.commits import find_newest_commit_number
lazy from coldfold_storage.repository import Repository


def handle_check(
    location: Location,
    checksums: Annotated[
        bool, Option("--checksums", help="Also read the data and verify its checksums. Needs no passphrase.")
    ] = False,
    read_data: Annotated[
        bool, Option("--read-data", help="Also decrypt every block and listing. Needs the passphrase.")
    ] = False,
    share: Annotated[
        str | None, Option(metavar="1/N", help="Read one of N parts of the data. The date selects it.")
    ] = None,
    rotate: Annotated[
        Literal["day", "week", "month"], Option(help="How often --share moves on to the next part.")
    ] = "month",
    part: Annotated[int | None, Option(metavar="K", help="Read this part, whatever the date.")] = None,
    verify_budget: Annotated[
        float,
        Option(metavar="USD", help="Verify the next checksums of the rotation, for at most USD in 30 days."),
    ] = 0.0,
    verify_limit: Annotated[
        str, Option(metavar="SIZE", help="The maximum that one run reads with --verify-budget.")
    ] = "1TiB",
    in_region: JobsInRegion = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Check the structure, show the price of reading, and change nothing.")
    ] = False,
    read_only: Annotated[
        bool, Option("--read-only", help="Only report: invalidate no slot, and mark no snapshot as damaged.")
    ] = False,
    stores_report: Annotated[
        bool, Option("--report", help="Store a run report in the bucket, for the metrics.")
    ] = False,
    engine: EngineName = None,
    master: Master = None,
    wait_busy: WaitBusy = "30min",
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Check for damage. By default only the structure, which needs no passphrase and reads no cold data.

    Given a passphrase, it reports the affected files as well as the snapshots. Exit code 6 means damage.

    Example: coldfold check --read-data --share 1/12
    """
    validate_budget("--verify-budget", verify_budget)
    if (max_bytes := parse_size(verify_limit)) <= 0:
        raise UsageError(f"--verify-limit is {verify_limit}; it must be above 0")
    if verify_budget and (checksums or read_data):
        raise UsageError("give --verify-budget, or --checksums or --read-data, not both")
    if share is not None and not (checksums or read_data):
        raise UsageError("--share is for --checksums or --read-data")
    if part is not None and share is None:
        raise UsageError("--part needs --share, such as --share 1/12")
    if stores_report and dry_run:
        raise UsageError("--report writes to the bucket, which --dry-run must not")
    repository = open_damaged_repository(location)
    started = repository.runtime.now()
    subset = DataSubset() if share is None else DataSubset.parse(share, part, rotate, started)
    request = CheckRequest(
        depth="data" if read_data else "checksums" if checksums or verify_budget else "structure",
        subset=subset,
        dry_run=dry_run,
        read_only=read_only,
        wait_seconds=parse_duration(wait_busy),
        budget=ScrubBudget(verify_budget, max_bytes, in_region) if verify_budget else None,
    )
    load_keys = _make_key_loader(repository, password_file, required=read_data and not dry_run)
    prefix = "" if share is None else f"part {subset.part} of {subset.part_count}: "
    with open_engine(repository, engine, master) as job_engine, show_progress() as progress:

        def print_cost(cost: ReadCost) -> None:
            progress.warn(prefix + _format_read_cost(cost))

        report = run_check(repository, job_engine, request, load_keys, progress, print_cost)
    if stores_report:
        commit_number = find_newest_commit_number(repository.store)
        store_report(repository, report.to_job_report(), started, commit_number=commit_number)
    if as_json:
        print_json(report)
    else:
        _print_check_report(report)
    raise Exit(get_check_exit_code(report))


def _format_read_cost(cost: ReadCost) -> str:
    cold = f" ({format_size(cost.cold_bytes)} of it cold)" if cost.cold_bytes else ""
    egress = f", plus {format_cost(cost.egress_cost_usd)} from outside the bucket's region"
    return (
        f"reading {format_size(cost.size_bytes)}{cold} from {cost.containers:,} containers "
        f"costs {format_cost(cost.cost_usd)}{egress if cost.egress_cost_usd else ''}"
    )


def _make_key_loader(repository: Repository, password_file: Path | None, *, required: bool) -> KeyLoader:
    """Unlock the keys now if they are `required`. Otherwise unlock them on demand, and never prompt."""
    if required:
        keys = UnlockedKeys(repository, read_passphrase(password_file))
        return lambda: keys

    def load_keys() -> UnlockedKeys | None:
        try:
            has_passphrase = password_file or get_passphrase_variable("COLDFOLD_PASSWORD") is not None
            return UnlockedKeys(repository, read_passphrase(password_file)) if has_passphrase else None
        except ColdfoldError as error:
            warn(f"warning: the affected files cannot be listed: {error}")
            return None

    return load_keys


def _print_check_report(report: CheckReport) -> None:
    for line in report.warnings:
        warn(f"warning: {line}")
    for line in report.unread:
        warn(f"not checked: {line}")
    for line in report.damage:
        print_line(f"damage: {line}")
    for row in report.affected:
        print_line(f"snapshot {row.id} of {row.system}: {row.problem}")
        for path in row.files or ():
            print_line(f"  {path}")
        if row.more_files:
            print_line(f"  and {row.more_files:,} more")
    if report.pass_days:
        warn(f"at this rate every container is read once in about {report.pass_days:,} days")
    checked = f"checked {report.snapshots:,} snapshots and {report.containers:,} containers"
    if not report.damage and not report.affected:
        unread = f", but {len(report.unread):,} not read" if report.unread else ""
        print_line(f"{checked}: no damage found{unread}")
        return
    print_line(
        f"{checked}: {len(report.damage):,} objects damaged, {len(report.affected):,} snapshots affected"
    )
    if report.affected:
        warn("the next backup of the same files, from any system, uploads the lost blocks again")
    warn("put back any objects that you have a copy or an earlier version of, then run `coldfold repair`")


def handle_repair(
    location: Location,
    dry_run: DryRun = False,
    roll_back: Annotated[
        bool,
        Option("--roll-back", help="If the newest state cannot be rebuilt, roll back to the previous one."),
    ] = False,
    engine: EngineName = None,
    master: Master = None,
    wait_busy: WaitBusy = DEFAULT_WAIT,
    as_json: Json = False,
) -> None:
    """Rebuild damaged metadata, invalidate unreadable blocks, and restore those that are intact again.

    It deletes no data and needs no passphrase. Exit code 6 means that some damage remains.

    Example: coldfold repair --dry-run
    """
    wait_seconds = parse_duration(wait_busy)
    repository = open_damaged_repository(location)
    with open_engine(repository, engine, master) as job_engine:
        on_plan = (lambda _: None) if as_json else _print_repair_plan
        report = repair_repository(
            repository, job_engine, wait_seconds, dry_run=dry_run, roll_back=roll_back, on_plan=on_plan
        )
    if as_json:
        print_json(report)
    elif dry_run:
        print_line("dry run: nothing was changed")
    else:
        _print_repair_result(report)
    raise Exit(get_job_exit_code(report))


def _print_repair_plan(report: RepairReport) -> None:
    for line in report.found:
        print_line(f"found: {line}")
    for line in report.steps:
        print_line(f"step:  {line}")
    if report.price.containers:
        print_line(_format_read_cost(report.price))


def _print_repair_result(report: RepairReport) -> None:
    for line in report.problems:
        print_line(f"left:  {line}")
    if report.problems:
        warn("put back what you have a copy of and repair again, back up the files, or forget the snapshots")
    elif report.steps:
        print_line("repaired")
    else:
        print_line("nothing to repair; `coldfold check --checksums` also reads the data")

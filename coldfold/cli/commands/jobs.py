"""The commands that run a batch job: `dedup`, `finalize`, `gc` and `costs`."""

from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Exit, Option

from coldfold.cli.options import (
    DryRun,
    EngineName,
    JobOptions,
    JobsInRegion,
    Json,
    Location,
    Master,
    System,
    resolve_system_name,
)
from coldfold.cli.output import (
    format_cost,
    format_size,
    format_table,
    merge_fields,
    print_result,
    warn,
)
from coldfold.workflows.exit_codes import get_job_exit_code
lazy from coldfold.workflows.jobs import (
    apply_egress_pricing,
    open_engine,
    run_and_store_report,
    store_report,
)
lazy from coldfold.workflows.retention import make_name_selector
lazy from coldfold_common.units import parse_duration
lazy from coldfold_jobs.costs import CostReport, StorageCost, compute_costs
lazy from coldfold_jobs.dedup.batch import run_batch_dedup
lazy from coldfold_jobs.finalize import run_finalize
lazy from coldfold_jobs.gc.batch import preview_gc, run_batch_gc
lazy from coldfold_jobs.gc.plan import GcSummary, KeptGarbage
lazy from coldfold_jobs.report import JobReport
lazy from coldfold_storage.catalogue import list_snapshots
lazy from coldfold_storage.repository import open_repository

_NUMERIC = ("CONTAINERS", "SNAPSHOTS", "SOURCE", "STORED", "GARBAGE", "PER MONTH")
"""The right-aligned columns."""


def handle_dedup(
    job: JobOptions, engine: EngineName = None, master: Master = None, as_json: Json = False
) -> None:
    """Plan the uploads of all submitted snapshots (BatchDedup). Needs no passphrase.

    Example: coldfold dedup --engine spark --master 'local[*]'
    """
    repository, wait_seconds = job.open_repository()
    with open_engine(repository, engine, master) as job_engine:
        report = run_and_store_report(
            repository, lambda: run_batch_dedup(repository, job_engine, wait_seconds)
        )
    print_result(report, _format_counts(report), as_json=as_json)
    _exit_on_problems(report, as_json=as_json)


def handle_finalize(job: JobOptions, as_json: Json = False) -> None:
    """Confirm uploads and mark snapshots ready. Needs no passphrase.

    Example: coldfold finalize -r s3://backups/coldfold
    """
    repository, wait_seconds = job.open_repository()
    report = run_and_store_report(repository, lambda: run_finalize(repository, wait_seconds))
    print_result(report, _format_counts(report), as_json=as_json)
    _exit_on_problems(report, as_json=as_json)


def handle_gc(
    job: JobOptions,
    dry_run: DryRun = False,
    grace: Annotated[
        str | None,
        Option(metavar="TIME", help="Override the undo (7d), deletion (1d) and report (90d) periods."),
    ] = None,
    in_region: JobsInRegion = False,
    engine: EngineName = None,
    master: Master = None,
    as_json: Json = False,
) -> None:
    """Drop expired and forgotten snapshots, and free space where that saves money. Needs no passphrase.

    Example: coldfold gc --dry-run
    """
    grace_seconds = None if grace is None else parse_duration(grace)
    repository, wait_seconds = job.open_repository(dry_run=dry_run)
    repository = apply_egress_pricing(repository, in_region=in_region)
    with open_engine(repository, engine, master) as job_engine:
        started, usage_before = repository.runtime.now(), repository.metered.usage
        if dry_run:
            result = preview_gc(repository, job_engine, grace_seconds)
        else:
            result = run_batch_gc(repository, job_engine, wait_seconds, grace_seconds)
        report = store_report(repository, result, started, usage_before)
    summary = "dry run: nothing was changed" if dry_run and not report.problems else _format_counts(report)
    document = merge_fields(report, {"dry_run": dry_run, "plan": result.plan})
    print_result(document, [*_format_plan(result.plan), "", summary], as_json=as_json)
    _exit_on_problems(report, as_json=as_json)


def _format_plan(plan: GcSummary) -> Iterator[str]:
    for snapshot, cause in plan.snapshots_dropped.items():
        yield f"drop snapshot {snapshot} ({cause})"
    for snapshot in plan.snapshots_forgotten:
        remedy = f"to keep it, run `coldfold expire {snapshot} --keep RULE` or `coldfold hold {snapshot}`"
        yield f"forget snapshot {snapshot} (expired early or after a clock jump); {remedy}"
    yield f"delete   {plan.containers_deleted:,} empty containers"
    yield (
        f"rewrite  {plan.containers_rewritten:,} containers: {format_size(plan.bytes_rewritten)} moves, "
        f"{format_size(plan.bytes_changing_class)} of it to another class"
    )
    yield f"free     {format_size(plan.bytes_freed)}"
    yield f"spend    {format_cost(plan.cost_usd)} now, to save {format_cost(plan.savings_usd)}"
    yield from _format_garbage(plan.garbage_kept)


def handle_costs(
    location: Location,
    names: Annotated[
        list[str] | None, Argument(metavar="SNAPSHOT", help="Also show what forgetting them would free.")
    ] = None,
    system: System = None,
    engine: EngineName = None,
    master: Master = None,
    as_json: Json = False,
) -> None:
    """Show the monthly cost by storage class and by system. Needs no passphrase.

    Example: coldfold costs 3fa9c2
    """
    repository = open_repository(location)
    selected_ids = set()
    if names:
        selector = make_name_selector(names, resolve_system_name(system), each_latest=True)
        selected_ids = {snapshot.id for snapshot in selector(list_snapshots(repository, forgotten=True))}
    with open_engine(repository, engine, master) as job_engine:
        result = compute_costs(repository, job_engine, selected_ids)
    print_result(result, _format_costs(result), as_json=as_json)


def _format_cells(cost: StorageCost | KeptGarbage) -> tuple[str, str]:
    return format_size(cost.size_bytes), format_cost(cost.monthly_cost_usd)


def _format_costs(costs: CostReport) -> Iterator[str]:
    classes = [(row.storage_class, f"{row.containers:,}", *_format_cells(row)) for row in costs.classes]
    classes.append(("metadata", "", *_format_cells(costs.metadata)))
    classes.append(("total", "", "", format_cost(costs.monthly_cost_usd)))
    yield from format_table(("CLASS", "CONTAINERS", "STORED", "PER MONTH"), classes, _NUMERIC)
    yield ""
    systems = (
        (row.system, f"{row.snapshots:,}", format_size(row.source_bytes), *_format_cells(row))
        for row in costs.systems
    )
    yield from format_table(("SYSTEM", "SNAPSHOTS", "SOURCE", "STORED", "PER MONTH"), systems, _NUMERIC)
    yield from _format_garbage(costs.garbage)
    yield ""
    if costs.pending_deletion_bytes:
        yield f"{format_size(costs.pending_deletion_bytes)} more is deleted after its grace period"
    restore_cost = format_cost(costs.expected_restore_monthly_cost_usd)
    yield f"restores should cost {restore_cost} a month, without egress"
    yield "dedup saves {}, {} a month".format(*_format_cells(costs.saved_by_dedup))
    yield f"placement saves {format_cost(costs.monthly_placement_savings_usd)} a month"
    if costs.freed_by_forgetting:
        size, cost = _format_cells(costs.freed_by_forgetting)
        yield f"forgetting the given snapshots would free {size}, {cost} a month"


def _format_garbage(garbage: list[KeptGarbage]) -> Iterator[str]:
    if garbage:
        rows = ((*_format_cells(row), row.storage_class, row.reason) for row in garbage)
        yield ""
        yield from format_table(("GARBAGE", "PER MONTH", "CLASS", "RETAINED BECAUSE"), rows, _NUMERIC)


def _format_counts(report: JobReport) -> str:
    counts = []
    for name, count in report.counts.items():
        label = name.replace("_", " ").replace("condemned", "scheduled for deletion")
        counts.append(f"{label}: {format_size(count) if name.startswith('bytes') else f'{count:,}'}")
    return f"{report.job}: {', '.join(counts) or 'nothing to do'}"


def _exit_on_problems(report: JobReport, *, as_json: bool) -> None:
    """Warn of each problem, unless the JSON lists it, and exit with the job's code if there is one."""
    for problem in () if as_json else report.problems:
        warn(f"warning: {problem}")
    if report.problems:
        raise Exit(get_job_exit_code(report))

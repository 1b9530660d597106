"""The `cluster` commands, which start and monitor the Helm chart's jobs."""

import logging
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from coldfold.cli.options import Json, Location, OverdueAfter
from coldfold.cli.output import (
    format_datetime,
    format_table,
    print_json,
    print_line,
    print_result,
    warn,
)
from coldfold.workflows.exit_codes import EXIT_BUSY, EXIT_OMISSIONS
from coldfold_common.errors import UsageError
lazy from coldfold.workflows.jobs import read_newest_reports
lazy from coldfold.workflows.metrics import collect_metrics, format_metrics, serve_metrics
lazy from coldfold.workflows.series_status import OverdueRules
lazy from coldfold.workflows.status import gather_status
lazy from coldfold_common.units import parse_duration
lazy from coldfold_jobs.kubernetes.client import Cluster
lazy from coldfold_jobs.kubernetes.runs import (
    ClusterOverview,
    JobFollower,
    JobRunState,
    gather_overview,
    start_job,
)
lazy from coldfold_storage.repository import open_repository
lazy from coldfold_storage.runtime import Runtime

command = typer.Typer(
    help="Start and watch the jobs on Kubernetes.\n\nExample: coldfold cluster run dedup -n coldfold",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_STATES_BY_EXIT_CODE: dict[int, JobRunState] = {EXIT_OMISSIONS: "done with problems", EXIT_BUSY: "gave way"}

Namespace = Annotated[str | None, Option("-n", "--namespace", metavar="NAME", help="Default: the context's.")]
Release = Annotated[
    str | None, Option(metavar="NAME", help="The Helm release, if the namespace has several.")
]
Kubeconfig = Annotated[Path | None, Option(metavar="FILE", help="Default: KUBECONFIG, or ~/.kube/config.")]
Context = Annotated[str | None, Option(metavar="NAME", help="Default: the kubeconfig's current context.")]


@command.command("run")
def run_job(
    job: Annotated[Literal["dedup", "gc", "finalize", "check"], Argument(case_sensitive=False)],
    namespace: Namespace = None,
    release: Release = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    detach: Annotated[bool, Option("--detach", help="Only start it, and print the Job's name.")] = False,
    as_json: Json = False,
) -> None:
    """Start a job now, follow its log, and exit with its exit code. Ctrl-C leaves it running.

    Example: coldfold cluster run gc -n coldfold
    """
    cluster = Cluster(kubeconfig, context, namespace, release)
    name = start_job(cluster, job)
    if detach:
        print_result({"job": name}, name, as_json=as_json)
        return
    warn(f"started Job {name}")
    try:
        result = JobFollower(cluster, name, Runtime(), warn if as_json else _print_and_flush, warn).follow()
    except KeyboardInterrupt:
        warn(f"the Job keeps running; to stop it: kubectl delete job {name} -n {cluster.namespace}")
        raise
    if as_json:
        print_json(result)
    elif result.failure:
        warn(f"coldfold: Job {name} failed: {result.failure}")
    raise typer.Exit(result.exit_code)


@command.command("status")
def show_status(
    namespace: Namespace = None,
    release: Release = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Show the schedules, the last runs and the executors.

    Example: coldfold cluster status -n coldfold
    """
    overview = gather_overview(Cluster(kubeconfig, context, namespace, release), _STATES_BY_EXIT_CODE)
    print_result(overview, _format_overview(overview), as_json=as_json)


@command.command("metrics")
def export_metrics(
    location: Location,
    listen: Annotated[
        str | None, Option(metavar="ADDRESS", help="Serve them over HTTP here. Default: print them once.")
    ] = None,
    port: Annotated[int, Option(min=1, max=65535, metavar="NUMBER", help="With --listen.")] = 9464,
    refresh: Annotated[str, Option(metavar="TIME", help="With --listen: how often to read them.")] = "5min",
    overdue_after: OverdueAfter = None,
    as_json: Json = False,
) -> None:
    """Export the status and the jobs' last reports for Prometheus. Needs no passphrase and no cluster.

    Example: coldfold cluster metrics -r s3://backups/coldfold --listen 127.0.0.1
    """
    rules, refresh_seconds = OverdueRules.parse(overdue_after or ()), parse_duration(refresh)
    if refresh_seconds < 1:
        raise UsageError(f"--refresh {refresh}: give at least 1s")
    if listen:
        serve_metrics(
            location, rules, listen, port, refresh_seconds, Runtime(), partial(warn, level=logging.ERROR)
        )
    elif as_json:
        repository = open_repository(location)
        print_json({"status": gather_status(repository, rules), "reports": read_newest_reports(repository)})
    else:
        sys.stdout.write(format_metrics(collect_metrics(open_repository(location), rules)))


def _print_and_flush(line: str) -> None:
    print_line(line)
    sys.stdout.flush()


def _format_overview(overview: ClusterOverview) -> Iterator[str]:
    schedule_rows, run_rows = [], []
    for schedule in overview.schedules:
        cron = schedule.schedule + " (suspended)" * schedule.suspended
        last_success = format_datetime(schedule.last_success)
        schedule_rows.append((schedule.command, cron, schedule.time_zone or "-", last_success))
        for run in schedule.runs:
            exit_code = "-" if run.exit_code is None else str(run.exit_code)
            run_rows.append((run.job, format_datetime(run.created), run.state, exit_code, run.detail or ""))
    executor_rows = [
        (executor.pod, executor.job or "-", executor.phase, executor.node or "-", executor.detail or "")
        for executor in overview.executors
    ]
    yield from format_table(("COMMAND", "SCHEDULE", "TIME ZONE", "LAST SUCCESS"), schedule_rows)
    for header, rows in (
        (("JOB", "CREATED", "STATE", "EXIT", ""), run_rows),
        (("EXECUTOR", "JOB", "PHASE", "NODE", ""), executor_rows),
    ):
        yield ""
        yield from format_table(header, rows) if rows else [f"no {header[0].lower()}s"]

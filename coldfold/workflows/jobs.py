"""Runs a job on the chosen engine, and stores and reads the reports of runs."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

import msgspec

from coldfold_common.errors import ColdfoldError, NotFoundError, UsageError
from coldfold_jobs.report import JobReport, log
from coldfold_storage import layout
from coldfold_storage.repository import Repository
from coldfold_storage.store.locations import get_provider
from coldfold_storage.store.metered import StoreUsage
lazy from coldfold_jobs.engines.base import Engine
lazy from coldfold_jobs.engines.local import LocalEngine
lazy from coldfold_jobs.engines.spark import SparkEngine
lazy from coldfold_jobs.kubernetes.engine import KubernetesEngine
lazy from coldfold_placement.charges import estimate_read_cost, estimate_write_cost
lazy from coldfold_storage.policy import Policy

REPORTING_JOBS = ("dedup", "finalize", "gc", "check")
THIS_CLUSTER = "k8s"
"""As --master: the cluster that this pod runs in, with the settings that the chart mounts."""
_MAX_REPORT_BYTES = 64 << 20


class RunReport(JobReport, kw_only=True):
    """A job's report with its duration and requests, as stored in the repository."""

    started: float
    total_seconds: float
    requests: StoreUsage
    request_cost_usd: float = msgspec.field(name="request_dollars")
    """Reads are priced at the hot class. The plan of `gc` has the cost of reading cold containers."""


def read_newest_reports(repository: Repository) -> list[RunReport]:
    """Return the newest readable report of each job that has one."""
    store = repository.store

    def read_newest(job: str) -> RunReport | None:
        for info in store.list(layout.make_report_prefix(job)):
            try:
                return msgspec.json.decode(store.get(info.key, 0, _MAX_REPORT_BYTES), type=RunReport)
            except (NotFoundError, ValueError, RecursionError) as error:
                log.warning("report %s was skipped: %s", info.key, error)
        return None

    return [report for report in repository.runtime.map(read_newest, REPORTING_JOBS) if report]


@contextmanager
def open_engine(repository: Repository, name: str | None, master: str | None) -> Iterator[Engine]:
    """Yield the engine that --engine and --master select, and stop Spark afterwards."""
    if name == "local" and master:
        raise UsageError("--master is for --engine spark")
    if name == "spark" or master:
        spark = KubernetesEngine() if master == THIS_CLUSTER else SparkEngine(master or "local[*]")
        with closing(spark):
            yield spark
    else:
        yield LocalEngine(repository.runtime)


def run_and_store_report(repository: Repository, job: Callable[[], JobReport]) -> RunReport:
    """Run `job` and store its report, unless it had nothing to do and so took no lease."""
    started, usage_before = repository.runtime.now(), repository.metered.usage
    return store_report(repository, job(), started, usage_before)


def store_report(
    repository: Repository,
    result: JobReport,
    started: float,
    usage_before: StoreUsage | None = None,
    commit_number: int | None = None,
) -> RunReport:
    """Store `result` under its last lease's number, or else `commit_number`. With neither, only return it."""
    usage = repository.metered.usage - (usage_before or StoreUsage())
    run_number = result.runs[-1] if result.runs else commit_number
    report = RunReport(
        **{name: getattr(result, name) for name in JobReport.__struct_fields__},
        started=started,
        total_seconds=repository.runtime.now() - started,
        requests=usage,
        request_cost_usd=_estimate_request_cost(repository.config.policy, usage),
    )
    key = None if run_number is None else layout.make_report_key(report.job, run_number, started)
    if key:
        try:
            repository.store.create(key, msgspec.json.encode(report))
        except ColdfoldError as error:
            report.record_problem(f"the run's report could not be stored: {error}")
    fields = {"job": report.job, "seconds": round(report.total_seconds, 3), "report": key}
    log.info("%s: finished", report.job, extra={"fields": fields})
    return report


def _estimate_request_cost(policy: Policy, usage: StoreUsage) -> float:
    hot = policy.metadata_policy
    writes = (
        estimate_write_cost(policy, policy.get_tier(name), class_usage.requests)
        if name
        else estimate_write_cost(hot, 0, class_usage.requests)
        for name, class_usage in usage.create_by_class.items()
    )
    reads = estimate_read_cost(hot, 0, usage.get.requests + usage.head.requests, 0, egress=False)
    return sum(writes) + reads + usage.list.requests * policy.prices.list_per_1000 / 1000


def apply_egress_pricing(repository: Repository, *, in_region: bool) -> Repository:
    """Return `repository` with a policy that charges egress for rewrites, if this host would pay it."""
    if in_region or get_provider(repository.location) is None:
        return repository
    config = msgspec.structs.replace(
        repository.config, policy=msgspec.structs.replace(repository.config.policy, gc_pays_egress=True)
    )
    return replace(repository, config=config)

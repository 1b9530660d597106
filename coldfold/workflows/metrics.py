"""Builds the Prometheus metrics, and writes or serves them. Needs no key, and only reads."""

import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from itertools import chain
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, MetricsHandler, generate_latest, write_to_textfile

from coldfold.workflows.series_status import OverdueRules
from coldfold.workflows.status import RepositoryStatus, SystemStatus, gather_status
from coldfold_common.errors import ColdfoldError
from coldfold_storage.repository import Repository, open_repository
from coldfold_storage.runtime import MINUTE, Runtime
lazy from coldfold.workflows.jobs import RunReport, read_newest_reports

type _Sample = tuple[str, dict[str, str], float]
"""A gauge's name without the prefix `coldfold_`, its labels and its value."""

_STATUS_GAUGES = {
    "status_timestamp_seconds": "When the repository was read.",
    "status_ok": "1 if `coldfold status` exits with 0.",
    "repository_problems": "Problems that belong to no system, by reason. Absent if there are none.",
    "last_ready_timestamp_seconds": (
        "When the newest ready snapshot was taken; 0 if there is none. Of several agents, the oldest."
    ),
    "overdue": "1 if the series has gone too long without a complete snapshot, for any of its agents.",
    "last_complete_timestamp_seconds": "When the newest complete snapshot was taken; 0 if there is none.",
    "series_period_seconds": "The period that the agent has published for the set.",
    "series_last_run_failed": "1 if the agent has published an error for the last run of the set.",
    "series_problem": "1 for each reason that the series makes `coldfold status` exit with 1; else absent.",
    "system_problems": "Problems of a system that belong to no series, by reason. Absent if there are none.",
    "active_agents": "Agents that currently back up under the system's name.",
    "pending_upload_containers": "Containers assigned to the system that are not confirmed yet.",
    "oldest_pending_upload_age_seconds": "Age of the oldest pending upload; 0 if there is none.",
    "snapshots": "Snapshots that are not forgotten, by state.",
    "lease_held": "1 if a job owns an unexpired lease.",
    "lease_start_timestamp_seconds": "When the job took the lease.",
    "lease_heartbeat_timestamp_seconds": "When the lease's owner last wrote a heartbeat.",
}
_REPORT_GAUGES = {
    "last_run_timestamp_seconds": "End of the last non-idle run.",
    "last_run_seconds": "Duration of the last run, including waits.",
    "last_run_problems": "Problems that the last run reported.",
    "last_run_damage_found": "1 if the last run found damage.",
    "last_run_requests": "Requests that the last run sent to the store.",
    "last_run_request_dollars": "List price of the last run's requests.",
    "last_run_stage_seconds": "Duration of each stage of the last run.",
    "last_run_items": "Counts from the report of the last run.",
}


@dataclass(frozen=True, eq=False)
class _ConstantCollector:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def make_registry(metrics: Iterable[Metric]) -> CollectorRegistry:
    """Return a registry that always reports `metrics`."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(_ConstantCollector(list(metrics)))
    return registry


def format_metrics(metrics: Iterable[Metric]) -> str:
    """Format `metrics` in Prometheus' text format."""
    return generate_latest(make_registry(metrics)).decode()


def write_textfile(path: Path, metrics: Iterable[Metric]) -> None:
    """Replace `path` atomically. It is world-readable, because node_exporter runs as another user."""
    try:
        write_to_textfile(str(path), make_registry(metrics))
        path.chmod(0o644)
    except OSError as error:
        raise ColdfoldError(f"cannot write the metrics to {path}: {error.strerror}") from error


def collect_status_metrics(status: RepositoryStatus) -> list[Metric]:
    """Return the gauges for the series, systems and lease in `status`."""
    return _build_gauges(_STATUS_GAUGES, _iter_status_samples(status))


def collect_report_metrics(reports: Iterable[RunReport]) -> list[Metric]:
    """Return the gauges of the jobs' newest runs."""
    return _build_gauges(_REPORT_GAUGES, chain.from_iterable(map(_iter_report_samples, reports)))


def _build_gauges(help_by_name: Mapping[str, str], samples: Iterable[_Sample]) -> list[Metric]:
    gauges = {name: Metric(f"coldfold_{name}", text, "gauge") for name, text in help_by_name.items()}
    for name, labels, value in samples:
        gauges[name].add_sample(gauges[name].name, labels, value)
    return list(gauges.values())


def _to_epoch_seconds(time: datetime | None) -> int:
    return int(time.timestamp()) if time else 0


def _iter_status_samples(status: RepositoryStatus) -> Iterator[_Sample]:
    now, lease = _to_epoch_seconds(status.time), status.lease
    yield "status_timestamp_seconds", {}, now
    yield "status_ok", {}, status.ok
    for kind, count in Counter(problem.kind for problem in status.problems).items():
        yield "repository_problems", {"reason": kind}, count
    for system in status.systems:
        yield from _iter_series_samples(system)
        labels, uploads = {"system": system.system}, system.pending_uploads
        for kind, count in Counter(problem.kind for problem in system.problems).items():
            yield "system_problems", labels | {"reason": kind}, count
        yield "active_agents", labels, len(system.active_agents)
        yield "pending_upload_containers", labels, uploads.containers
        age_seconds = now - _to_epoch_seconds(uploads.since or status.time)
        yield "oldest_pending_upload_age_seconds", labels, max(age_seconds, 0)
        for state, count in system.snapshots.items():
            yield "snapshots", labels | {"state": state}, count
    yield "lease_held", {}, lease is not None and not lease.is_expired
    if lease:
        labels = {"command": lease.job, "host": lease.host, "pid": str(lease.pid)}
        yield "lease_start_timestamp_seconds", labels, _to_epoch_seconds(lease.since)
        yield "lease_heartbeat_timestamp_seconds", labels, _to_epoch_seconds(lease.last_heartbeat)


def _iter_series_samples(system: SystemStatus) -> Iterator[_Sample]:
    expected_by_name = defaultdict(list)
    for series in system.series:
        labels = {"system": system.system, "series": series.series, "agent": series.agent}
        for problem in series.problems:
            yield "series_problem", labels | {"reason": problem.kind}, 1
        if series.expected:
            expected_by_name[series.series].append(series)
            yield "last_complete_timestamp_seconds", labels, _to_epoch_seconds(series.last_complete_created)
            yield "series_last_run_failed", labels, bool(series.last_error)
            if series.period_seconds:
                yield "series_period_seconds", labels, series.period_seconds
    for name, group in expected_by_name.items():
        labels = {"system": system.system, "series": name}
        oldest = min(_to_epoch_seconds(series.last_ready_created) for series in group)
        yield "last_ready_timestamp_seconds", labels, oldest
        yield "overdue", labels, any(series.overdue for series in group)


def _iter_report_samples(run: RunReport) -> Iterator[_Sample]:
    labels = {"command": run.job}  # Prometheus sets the label "job" itself.
    yield "last_run_timestamp_seconds", labels, int(run.started + run.total_seconds)
    yield "last_run_seconds", labels, run.total_seconds
    yield "last_run_problems", labels, len(run.problems)
    yield "last_run_damage_found", labels, run.damage_found
    yield "last_run_requests", labels, run.requests.requests
    yield "last_run_request_dollars", labels, run.request_cost_usd
    for stage, seconds in run.seconds.items():
        yield "last_run_stage_seconds", labels | {"stage": stage}, seconds
    for item, count in run.counts.items():
        yield "last_run_items", labels | {"item": item}, count


def collect_metrics(repository: Repository, rules: OverdueRules) -> list[Metric]:
    """Read the status and the newest run reports, and return all their gauges."""
    status, reports = gather_status(repository, rules), read_newest_reports(repository)
    return [*collect_status_metrics(status), *collect_report_metrics(reports)]


class _Server(ThreadingHTTPServer):
    registry: CollectorRegistry | None = None

    def __init__(self, address: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), _Handler)

    def server_bind(self) -> None:
        """Bind without HTTPServer's reverse DNS lookup, which can stall."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)


class _Handler(MetricsHandler):
    server: _Server
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/healthz":
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(b"ok\n")
        elif path != "/metrics":
            self.send_error(HTTPStatus.NOT_FOUND)
        elif self.server.registry is None:
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, "The repository has not been read yet")
        else:
            self.registry = self.server.registry
            super().do_GET()


def serve_metrics(
    location: str,
    rules: OverdueRules,
    address: str,
    port: int,
    refresh_seconds: float,
    runtime: Runtime,
    warn: Callable[[str], None],
) -> None:
    """Serve /metrics until interrupted, and refresh it every `refresh_seconds`.

    A scrape sends no request to the store. While the repository cannot be read, the last values stay, and
    `status_timestamp_seconds` shows their age.
    """
    try:
        server = _Server(address, port)
    except OSError as error:
        raise ColdfoldError(f"cannot listen on {address} port {port}: {error.strerror}") from error
    with server, runtime.create_pool(1) as pool:
        pool.submit(server.serve_forever)
        try:
            while True:
                try:
                    repository = open_repository(location, runtime)
                    server.registry = make_registry(collect_metrics(repository, rules))
                except (ColdfoldError, OSError) as error:
                    warn(f"cannot refresh the metrics: {error}")
                    runtime.sleep(min(refresh_seconds, MINUTE))
                else:
                    runtime.sleep(refresh_seconds)
        finally:
            server.shutdown()

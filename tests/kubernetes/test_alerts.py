"""A real Prometheus scrapes the real exporter and evaluates the chart's rules."""

import json
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest

from coldfold_common.errors import ColdfoldError
from coldfold_storage import layout
from coldfold_storage.runtime import DAY, HOUR
from tests.harness import Fleet, run_coldfold, run_coldfold_json
from tests.kubernetes.chart import render, wait_until
from tests.monitoring.support import change_state, make_agent_system, publish_sets
from tests.runtimes import ManualRuntime
from tests.servers.process import find_free_port, is_listening, run_server
from tests.servers.tools import get_tool_path

# CronJob, Job, start time and condition.
JOB_HISTORY = [
    ("coldfold-gc", "gc-1", 100, "complete"),
    ("coldfold-gc", "gc-2", 200, "failed"),
    ("coldfold-gc", "gc-still-running", 300, None),
    ("coldfold-dedup", "dedup-1", 100, "failed"),
    ("coldfold-dedup", "dedup-2", 200, "complete"),
    ("coldfold-check", "check-1", 100, "failed"),
    ("another-gc", "another-1", 100, "failed"),
]


def fetch_text(port, path):
    with urlopen(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
        return reply.read().decode()


@contextmanager
def run_exporter(location, directory, port, *options):
    arguments = ["cluster", "metrics", "-r", location, "--listen=127.0.0.1", f"--port={port}", "--refresh=1s"]
    arguments += options
    with run_server(
        [sys.executable, "-m", "coldfold", *arguments], directory / "exporter.log", is_listening(port)
    ) as process:
        yield process


@contextmanager
def run_kube_state_metrics(directory):
    """What the real one publishes about those Jobs."""
    lines = []
    for owner, job, started, ending in JOB_HISTORY:
        labels = f'namespace="backups",job_name="{job}"'
        lines.append(f'kube_job_owner{{{labels},owner_kind="CronJob",owner_name="{owner}"}} 1')
        lines.append(f"kube_job_status_start_time{{{labels}}} {started}")
        for condition in ("true", "false", "unknown") if ending else ():
            lines.append(f'kube_job_{ending}{{{labels},condition="{condition}"}} {int(condition == "true")}')
    (directory / "metrics").write_text("\n".join(lines) + "\n")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@contextmanager
def run_prometheus(directory, exporter_port, jobs_port=None):
    rules = render(metrics={"operator": True})["PrometheusRule", "coldfold-alerts"]["spec"]
    (directory / "rules.json").write_text(json.dumps(rules))
    exporter_labels = {"namespace": "backups", "service": "coldfold-metrics"}
    targets = [
        {"targets": [f"127.0.0.1:{exporter_port}"], "labels": exporter_labels},
        {"targets": [f"127.0.0.1:{jobs_port}"] if jobs_port else []},
    ]
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.json"],
        "scrape_configs": [{"job_name": "all", "static_configs": targets}],
    }
    (directory / "prometheus.yml").write_text(json.dumps(config))
    port = find_free_port()

    def get_alerts():
        """Pending or firing, each with its summary."""
        alerts = json.loads(fetch_text(port, "/api/v1/alerts"))["data"]["alerts"]
        subjects = ("system", "owner_name", "command", "namespace")
        return {
            (labels["alertname"], next(labels[name] for name in subjects if name in labels)): summary
            for labels, summary in ((alert["labels"], alert["annotations"]["summary"]) for alert in alerts)
        }

    command = [get_tool_path("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
    with run_server(command, directory / "prometheus.log", get_alerts, {}):
        yield get_alerts


def test_each_alert_fires_for_its_cause_alone(tmp_path):
    runtime = ManualRuntime(time=time.time() - 3 * DAY)
    fleet = Fleet(tmp_path, runtime=runtime, location=tmp_path / "repository", tiny=True)
    fleet.add_system("silent").write_files({"a": b"a"}).backup(series="home")
    runtime.sleep(2 * DAY)
    fleet.add_system("healthy").write_files({"b": b"b"}).backup()
    stuck = fleet.add_system("stuck").write_files({"c": b"c"})
    stuck.submit()
    fleet.dedup()
    run_coldfold("gc", repository=fleet.location)
    fleet.repository.store.create(layout.make_receipt_prefix("healthy") + "cut", b"not a receipt")
    run_coldfold("finalize", repository=fleet.location, expected_exit_code=3)
    failed_jobs = {("ColdfoldJobFailed", "coldfold-gc"), ("ColdfoldJobFailed", "coldfold-check")}
    expected = failed_jobs | {
        ("ColdfoldSystemOverdue", "silent"),
        ("ColdfoldUploadStuck", "stuck"),
        ("ColdfoldJobSetSomethingAside", "finalize"),
    }

    with ExitStack() as stack:
        port, jobs_port = find_free_port(), stack.enter_context(run_kube_state_metrics(tmp_path))
        process = stack.enter_context(run_exporter(fleet.location, tmp_path, port))
        get_alerts = stack.enter_context(run_prometheus(tmp_path, port, jobs_port))
        summaries = wait_until(lambda: (alerts := get_alerts()).keys() == expected and alerts, get_alerts, 90)
        assert summaries["ColdfoldUploadStuck", "stuck"].startswith("stuck has owed containers for ")

        stuck.upload()
        run_coldfold("finalize", repository=fleet.location)
        wait_until(
            lambda: get_alerts().keys() == failed_jobs | {("ColdfoldSystemOverdue", "silent")}, get_alerts, 90
        )

        process.terminate()
        assert process.wait(60) == 143
        wait_until(
            lambda: get_alerts().keys() == failed_jobs | {("ColdfoldMetricsStale", "backups")}, get_alerts, 90
        )


def test_each_problem_of_status_has_an_alert_except_a_pending_first_snapshot(tmp_path):
    runtime = ManualRuntime(time=time.time() - HOUR)
    fleet = Fleet(tmp_path, runtime=runtime, location=tmp_path / "repository", tiny=True)
    with ExitStack() as stack:
        port = find_free_port()
        stack.enter_context(run_exporter(fleet.location, tmp_path, port, "--overdue-after=healthy=1d"))
        get_alerts = stack.enter_context(run_prometheus(tmp_path, port))
        expected = {("ColdfoldRepositoryEmpty", "backups"), ("ColdfoldOverdueRuleUnmatched", "backups")}
        wait_until(lambda: get_alerts().keys() == expected, get_alerts, 90)

        names = ("healthy", "gone", "shrunk", "omitting", "future", "shared")
        systems = {name: make_agent_system(fleet, name, "a1") for name in names}
        ids = {name: system.backup(series="home") for name, system in systems.items()}
        systems["shrunk"].write_files({"file": None}).backup(series="home")
        make_agent_system(fleet, "shared", "b2").backup(series="home")

        def change(state):
            state.snapshots[ids["gone"]].forgotten_at = runtime.now()
            state.snapshots[ids["omitting"]].manifest.omission_count = 1
            state.snapshots[ids["future"]].manifest.created += DAY

        change_state(fleet, change)
        publish_sets(make_agent_system(fleet, "failing", "a1"), home="1d").publish_set_result(
            "home", ColdfoldError()
        )
        make_agent_system(fleet, "pending", "a1").submit(series="home")
        fleet.repository.store.create(layout.make_agent_report_key("garbled", "a1", 1), b"garbage")
        expected = {
            ("ColdfoldSeriesHasNoSnapshot", "gone"),
            ("ColdfoldSeriesHasNoSnapshot", "failing"),
            ("ColdfoldNewestSnapshotUnusable", "shrunk"),
            ("ColdfoldSnapshotHasOmissions", "omitting"),
            ("ColdfoldSnapshotInFuture", "future"),
            ("ColdfoldSystemNameShared", "shared"),
            ("ColdfoldAgentObjectUnreadable", "garbled"),
        }
        summaries = wait_until(lambda: (alerts := get_alerts()).keys() == expected and alerts, get_alerts, 90)
        assert summaries["ColdfoldNewestSnapshotUnusable", "shrunk"].endswith("shrunk/home is incomplete.")


def test_the_exporter_stays_up_until_there_is_a_repository(tmp_path):
    port = find_free_port()
    with run_exporter(tmp_path / "repository", tmp_path, port):
        assert fetch_text(port, "/healthz") == "ok\n"
        with pytest.raises(HTTPError, match="503"):
            fetch_text(port, "/metrics")
        wait_until(lambda: "cannot refresh the metrics" in (tmp_path / "exporter.log").read_text())
        Fleet(tmp_path, location=tmp_path / "repository")

        def is_served():
            try:
                return "coldfold_status_timestamp_seconds" in fetch_text(port, "/metrics")
            except HTTPError:
                return False

        wait_until(is_served)
        taken = run_coldfold(
            "cluster", "metrics", "--listen=127.0.0.1", f"--port={port}", "-r", tmp_path, expected_exit_code=1
        )
        assert "cannot listen" in taken.stderr


def test_the_metrics_come_from_each_jobs_newest_readable_report(tmp_path):
    fleet = Fleet(tmp_path, runtime=ManualRuntime(), location=tmp_path / "repository", tiny=True)
    nas = fleet.add_system("nas")
    for count in (1, 2):
        for index in range(count):
            nas.write_files({"file": bytes([count, index])}).submit()
        printed = run_coldfold_json("dedup", repository=fleet.location)
    fleet.repository.store.create(layout.make_report_key("dedup", 999, 0), b"{")

    assert run_coldfold_json("cluster", "metrics", repository=fleet.location)["reports"] == [printed]
    text = run_coldfold("cluster", "metrics", repository=fleet.location).stdout
    assert 'coldfold_last_run_items{command="dedup",item="snapshots_planned"} 2.0\n' in text
    assert 'coldfold_last_run_stage_seconds{command="dedup",stage="stages"} ' in text
    assert f'coldfold_last_run_request_dollars{{command="dedup"}} {printed["request_dollars"]}\n' in text

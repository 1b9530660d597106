"""What needs no control plane: sizing, the log format, and following a Job through failures."""

import json
from types import SimpleNamespace

import msgspec
import pytest

from coldfold_common.errors import TransientError
from coldfold_jobs.kubernetes.engine import ExecutorSettings
from coldfold_jobs.kubernetes.objects import Job, Pod
from coldfold_jobs.kubernetes.runs import OUTAGE_SECONDS, JobFollower
from tests.harness import Fleet, run_coldfold
from tests.runtimes import NEW_YEAR_2027, ManualRuntime

METADATA = {"name": "one", "uid": "1", "creationTimestamp": "2027-01-01T00:00:00Z"}


@pytest.mark.parametrize(("tasks", "count"), [(1, 2), (16, 2), (17, 3), (80, 10), (10**6, 10)])
def test_the_executor_count_follows_the_task_count_within_its_bounds(tasks, count):
    assert ExecutorSettings(min=2, max=10, cores=2, wait_minutes=1).choose_count(tasks) == count


def test_the_charts_master_is_refused_outside_its_pods(tmp_path):
    fleet = Fleet(tmp_path, location=tmp_path / "repository")
    outside = {"KUBERNETES_SERVICE_HOST": None}
    result = run_coldfold(
        "dedup", "--master", "k8s", repository=fleet.location, env=outside, expected_exit_code=2
    )
    assert "only in the Helm chart's pods" in result.stderr


def test_every_line_on_standard_error_has_the_requested_format(tmp_path):
    fleet = Fleet(tmp_path, location=tmp_path / "repository")
    fleet.add_system("nas").write_files({"file": b"content"}).submit()

    def log(style, location=fleet.location, expected_exit_code=0):
        return run_coldfold(
            "dedup", repository=location, env={"COLDFOLD_LOG": style}, expected_exit_code=expected_exit_code
        ).stderr

    lines = [json.loads(line) for line in log("json").splitlines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines)
    assert json.loads(fleet.repository.store.get(lines[-1]["report"]))["counts"]["snapshots_planned"] == 1
    failure = json.loads(log("json", tmp_path / "two\nlines", expected_exit_code=1))
    assert failure["level"] == "error"
    assert log("text").endswith("Z info dedup: finished\n")
    assert log(None) == ""
    assert log("xml", expected_exit_code=2) == "coldfold: COLDFOLD_LOG is 'xml': use json or text\n"


def make_job(*conditions):
    status = {"conditions": [condition | {"status": "True"} for condition in conditions]}
    return msgspec.convert({"metadata": METADATA, "status": status}, Job)


def make_pod(phase, **state):
    status = {"phase": phase, "containerStatuses": [{"name": "coldfold", "state": state}]}
    return msgspec.convert({"metadata": METADATA, "spec": {}, "status": status}, Pod)


def test_an_interrupted_log_stream_resumes_without_duplicates():
    log = [("1", "first"), ("1", "in the same instant"), ("2", "last")]
    pulling = make_pod("Pending", waiting={"reason": "ImagePullBackOff"})
    killed = make_pod("Failed", terminated={"exitCode": 137, "reason": "OOMKilled"})
    jobs = iter(
        [make_job(), make_job(), make_job(), make_job({"type": "Failed", "message": "too many attempts"})]
    )
    pods, lengths = iter([pulling, pulling, make_pod("Running"), killed]), iter([2, 3])

    def read_log(_):
        yield from log[: (length := next(lengths))]
        if length < len(log):
            raise TransientError("connection reset")

    cluster = SimpleNamespace(
        get_job=lambda _: next(jobs), list_pods=lambda _: [next(pods)], stream_log=read_log
    )
    shown, warnings = [], []
    result = JobFollower(cluster, "one", ManualRuntime(), shown.append, warnings.append).follow()
    assert shown == [text for _, text in log]
    assert warnings == ["pod one is waiting: ImagePullBackOff"]
    assert (result.exit_code, result.failure) == (137, "too many attempts (it ran out of memory)")


def test_an_api_outage_is_retried_until_the_timeout():
    def raise_unreachable(_):
        raise TransientError("cannot reach Kubernetes")

    runtime = ManualRuntime()
    with pytest.raises(TransientError, match="may still be running"):
        JobFollower(SimpleNamespace(get_job=raise_unreachable), "one", runtime, print, print).follow()
    assert runtime.now() - NEW_YEAR_2027 > OUTAGE_SECONDS

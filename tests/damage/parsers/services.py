"""Parsers of what Kubernetes, Spark and the clouds say, and of their settings. None opens a connection."""

import io
import json
import os
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch
from urllib.parse import urlsplit

import msgspec
from obstore import exceptions
from urllib3 import HTTPResponse

from coldfold.cli.output import format_datetime
from coldfold_common.errors import ColdfoldError
from coldfold_jobs.engines.spark_tasks import raise_task_error
from coldfold_jobs.kubernetes.client import Cluster
from coldfold_jobs.kubernetes.engine import load_driver_pod
from coldfold_jobs.kubernetes.objects import COMPONENT_LABEL, RELEASE_LABEL
from coldfold_jobs.kubernetes.runs import JobFollower, gather_overview, start_job
from coldfold_storage.store.base import Bucket
from coldfold_storage.store.cloud import make_client_factory
from coldfold_storage.store.cloud_errors import translate_error
from tests.damage.parsers.base import Parser, write
from tests.runtimes import NEW_YEAR_2027, ManualRuntime
from tests.servers.object_stores import OFFLINE_ENVIRONMENT

KUBECONFIG = b"""
current-context: test
contexts: [{name: test, context: {cluster: test, user: test}}]
clusters: [{name: test, cluster: {server: "http://127.0.0.1:9"}}]
users: [{name: test, user: {token: dummy}}]
"""
TIMESTAMP = "2027-01-01T00:00:00Z"


def make_kubernetes_object(name, owner, component, spec, status):
    labels = {RELEASE_LABEL: "coldfold", COMPONENT_LABEL: component}
    metadata = {"name": name, "uid": "1", "creationTimestamp": TIMESTAMP, "labels": labels}
    return {"metadata": metadata | {"ownerReferences": [{"name": owner}]}, "spec": spec, "status": status}


def make_job(name, ending):
    conditions = [{"type": ending, "status": "True", "reason": "BackoffLimitExceeded"}]
    return make_kubernetes_object(name, "gc", "gc", {}, {"conditions": conditions})


def make_pod(name, owner, component, phase, **state):
    status = {"phase": phase, "containerStatuses": [{"name": "coldfold", "state": state}]}
    return make_kubernetes_object(name, owner, component, {"nodeName": "node"}, status)


def make_valid_replies():
    """By the last part of the request's path."""
    template = {"metadata": {"labels": {}}, "spec": {"backoffLimit": 1}}
    schedule = {"schedule": "0 3 * * *", "timeZone": "UTC", "jobTemplate": template}
    pods = [
        make_pod("executor", "first", "executor", "Pending", waiting={"reason": "ErrImagePull"}),
        make_pod("first", "gc-1", "gc", "Succeeded", terminated={"exitCode": 0, "message": "3"}),
        make_pod("second", "gc-2", "gc", "Failed", terminated={"exitCode": 137, "reason": "OOMKilled"}),
    ]
    replies = {
        "cronjobs": {
            "items": [make_kubernetes_object("gc", "", "gc", schedule, {"lastSuccessfulTime": TIMESTAMP})]
        },
        "jobs": {"items": [make_job("gc-1", "Complete"), make_job("gc-2", "Failed")]},
        "gc-2": make_job("gc-2", "Failed"),
        "pods": {"items": pods},
    }
    log = b"2027-01-01T00:00:00.000000000Z one\r\n2027-01-01T00:00:01.000000000Z two\n"
    return {path: msgspec.json.encode(reply) for path, reply in replies.items()} | {"log": log}


class FakeApi:
    """A real Cluster, whose requests are answered from memory."""

    def __init__(self, directory):
        self.cluster = Cluster(write(directory / "kubeconfig", KUBECONFIG), None, None, None)
        self.cluster._api.call_api = self._answer
        self._valid, self._changed = make_valid_replies(), {}

    def parser(self, path, send_request, status=200, headers=None):
        def run(data):
            self._changed = {path: (data, status, headers)}
            return send_request()

        return Parser(run, [self._valid[path]])

    def _answer(self, method, url, *_, **__):
        path = "gc-2" if method == "POST" else urlsplit(url).path.rpartition("/")[2]
        data, status, headers = self._changed.get(path) or (self._valid.get(path, b""), 200, None)
        return SimpleNamespace(
            response=HTTPResponse(io.BytesIO(data), headers, status, preload_content=False)
        )


class TimeLimitedRuntime(ManualRuntime):
    """Ends the wait for a Job, which may validly run forever."""

    def sleep(self, seconds):
        if self.time > NEW_YEAR_2027:
            raise ColdfoldError("the Job is still running")
        super().sleep(seconds)


def make_cluster_parsers(directory):
    api = FakeApi(directory)

    def status():
        overview = gather_overview(api.cluster)
        json.dumps(msgspec.to_builtins(overview))
        for schedule in overview.schedules:
            for timestamp in (schedule.last_success, *(run.created for run in schedule.runs)):
                format_datetime(timestamp)

    def check_status_and_run():
        with suppress(ColdfoldError):
            status()
        expected_outcome = JobFollower(
            api.cluster, start_job(api.cluster, "gc"), TimeLimitedRuntime(), len, len
        ).follow()
        # A process's exit code is one byte, so 256 would pass for success.
        assert (1 if expected_outcome.failure else 0) <= expected_outcome.exit_code <= 255

    variables = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": "9",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "COLDFOLD_POD_NAME": "driver",
        "COLDFOLD_SPARK_DIR": str(directory),
    }

    def executors(data):
        write(directory / "executors.json", data)
        with patch.object(os, "environ", variables):
            driver = load_driver_pod()
        limits = driver.executors
        assert limits.min <= limits.choose_count(100) <= limits.max and limits.wait_minutes > 0
        assert all(isinstance(value, str) for value in driver.build_spark_settings(100).values())

    chart = b'{"min": 1, "max": 8, "cores": 4, "wait_minutes": 30, "settings": {"spark.driver.memory": "2g"}}'
    refusal = api.parser("cronjobs", status, 403)._replace(seeds=[b'{"message": "forbidden", "code": 403}'])
    return {
        "executors.json": Parser(executors, [chart]),
        "CronJobs": api.parser("cronjobs", check_status_and_run),
        "Jobs": api.parser("jobs", status),
        "Job": api.parser("gc-2", check_status_and_run),
        "pods": api.parser("pods", check_status_and_run),
        "pod's log": api.parser("log", check_status_and_run),
        "refusal": refusal,
    }


STORE_ERRORS = [
    b"Generic S3 error: Error performing GET http://127.0.0.1:9/b/k in 2ms - Server returned non-2xx "
    b"status code: 503 Service Unavailable: <Error><Code>SlowDown</Code><Message>Wait</Message></Error>",
    b"Generic S3 error: DeleteObjects request failed for key k: Access Denied (code: AccessDenied)",
    b"Generic GCS error: Error performing token request: status code: 401 Unauthorized",
    b"Generic MicrosoftAzure error: Error performing PUT http://127.0.0.1:9/b/k?sig=dummy in 1s - HTTP error"
    b'\n\nDebug source:\nHttpError { kind: Connect, source: Os { message: "Connection refused" } }',
    b"Generic S3 error: HTTP error\n\nDebug source:\nHttpError { kind: Timeout, source: TimedOut }",
]
TASK_ERRORS = [
    b"An error occurred.\nRuntimeError: <coldfold damage> runs/1 is damaged\n\tat org.apache.spark.Task",
    b"An error occurred.\n: org.apache.spark.SparkException: Job aborted\n\tat org.apache.spark.Task",
]


def assert_one_short_line(error):
    assert "\n" not in str(error) and len(str(error)) < 1000, str(error)


def make_cloud_parsers(_):
    kinds = (exceptions.GenericError, exceptions.AlreadyExistsError, FileNotFoundError)

    def parse_store_error(data):
        for kind, verb in zip(kinds, ("list", "write", "read"), strict=True):
            error = translate_error(
                kind(data.decode(errors="replace")), Bucket("s3", "bucket", ""), verb, "key"
            )
            assert isinstance(error, ColdfoldError)
            assert_one_short_line(error)

    def parse_task_error(data):
        try:
            raise_task_error(data.decode(errors="replace"))
        except ColdfoldError as error:
            assert "\n" not in str(error)
            raise

    def make_variable_parser(scheme, name, seed):
        def run(data):
            # Only the settings are read: no client is made, so nothing can reach the endpoint.
            with patch.object(
                os, "environ", OFFLINE_ENVIRONMENT | {name: os.fsdecode(data.replace(b"\0", b""))}
            ):
                make_client_factory(Bucket(scheme, "bucket", ""))

        return Parser(run, [seed])

    azure = (
        b"AccountName=testing;AccountKey=ZHVtbXk=;BlobEndpoint=http://127.0.0.1:9/a;EndpointSuffix=invalid"
    )
    return {
        "store error": Parser(parse_store_error, STORE_ERRORS),
        "task error": Parser(parse_task_error, TASK_ERRORS),
        "S3 endpoint": make_variable_parser("s3", "AWS_ENDPOINT_URL", b"http://[::1]:9/path"),
        "GCS emulator": make_variable_parser("gs", "STORAGE_EMULATOR_HOST", b"127.0.0.1:9"),
        "connection string": make_variable_parser("az", "AZURE_STORAGE_CONNECTION_STRING", azure),
    }

"""One release of the chart, in a namespace of its own, with a new repository behind a proxy."""

import json
import subprocess
import sys

from coldfold_storage.commits import Commit, find_newest_commit_number
from coldfold_storage.layout import make_commit_key
from coldfold_storage.runtime import Runtime
from tests.harness import Fleet
from tests.kubernetes.chart import CHART, REQUIRED, wait_until
from tests.servers.object_stores import SECRET

JOBS = ("dedup", "finalize", "gc", "check")
JVM_STARTUP_WARNINGS = (
    "WARNING: Using incubator modules: jdk.incubator.vector",
    "WARNING: package sun.security.action not in java.base",
)
"""Caused by the module options that Spark's launcher always adds, and printed before logging starts."""


def create_namespace(plane, name):
    """The API server refuses any pod there that breaks the strictest Pod Security Standard."""
    labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    plane.request("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})


def install(plane, namespace, *settings, release="coldfold", **values):
    file = plane.directory / f"{namespace}-values.json"
    file.write_text(json.dumps(REQUIRED | values))
    options = [f"--namespace={namespace}", f"--values={file}", *(f"--set={setting}" for setting in settings)]
    result = plane.run_helm("upgrade", "--install", release, CHART, *options)
    assert not result.stderr
    return result.stdout


class Installation:
    def __init__(self, kubelet, proxy, namespace, location, directory, settings, **config):
        self.kubelet, self.plane, self.proxy, self.namespace = kubelet, kubelet.plane, proxy, namespace
        self.fleet = Fleet(directory, runtime=Runtime(), location=location, tiny=True, **config)
        self.settings = [*(f"jobs.{job}.suspend=true" for job in JOBS), *settings]
        self.commands = []
        create_namespace(self.plane, namespace)
        secret = {"metadata": {"name": "store"}, "stringData": {"AWS_SECRET_ACCESS_KEY": SECRET}}
        self.plane.request("POST", f"/api/v1/namespaces/{namespace}/secrets", secret)
        kubelet.namespaces.add(namespace)
        self.upgrade()

    def upgrade(self, **values):
        # Each pod signs with its own name, which tells the proxy who is asking.
        env = [
            {"name": "AWS_ENDPOINT_URL", "value": self.proxy.endpoint},
            {"name": "AWS_ACCESS_KEY_ID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
        ]
        values |= {
            "repository": self.fleet.location,
            "env": env,
            "envFrom": [{"secretRef": {"name": "store"}}],
        }
        install(self.plane, self.namespace, *self.settings, **values)

    def start(self, *arguments):
        """`coldfold cluster`, in the background."""
        cluster_options = [f"--kubeconfig={self.plane.kubeconfig}", f"--namespace={self.namespace}"]
        command = [sys.executable, "-m", "coldfold", "cluster", *arguments, *cluster_options]
        self.commands.append(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        )
        return self.commands[-1]

    def finish(self, process, expected_exit_code=0):
        """Returns its standard output and error."""
        try:
            output, errors = process.communicate(timeout=400)
        except subprocess.TimeoutExpired:
            raise AssertionError(self.get_logs()) from None
        assert process.returncode == expected_exit_code, f"{output}\n{errors}\n{self.get_logs()}"
        return output, errors

    def run(self, job, expected_exit_code=0):
        """Returns the JSON lines of its log."""
        return parse_json_lines(self.finish(self.start("run", job), expected_exit_code)[0])

    def get_status(self):
        return json.loads(self.finish(self.start("status", "--json"))[0])

    def wait_until(self, condition):
        return wait_until(condition, self.get_logs)

    def wait_for_blocked_pod(self, gate, process):
        """The pod whose request the gate blocks, once there is one."""
        self.wait_until(lambda: gate.request or process.poll() is not None)
        assert gate.request, f"{process.communicate()[1]}{self.get_logs()}"
        return gate.request.caller

    def list_jobs(self, command):
        selector = f"labelSelector=app.kubernetes.io/component={command}"
        jobs = self.plane.request("GET", f"/apis/batch/v1/namespaces/{self.namespace}/jobs?{selector}")[
            "items"
        ]
        return sorted(jobs, key=lambda job: job["metadata"]["creationTimestamp"])

    def get_started_pods(self, component):
        """By name, oldest first, deleted ones included."""
        return {
            name: pod
            for name, pod in list(self.kubelet.pods.items())
            if pod["metadata"]["namespace"] == self.namespace
            and component in (None, pod["metadata"]["labels"]["app.kubernetes.io/component"])
        }

    def delete_pod(self, name, **options):
        self.plane.request("DELETE", f"/api/v1/namespaces/{self.namespace}/pods/{name}", options)

    def evict_pod(self, name):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        self.plane.request("POST", f"/api/v1/namespaces/{self.namespace}/pods/{name}/eviction", eviction)

    def list_commits(self):
        store = self.fleet.repository.store
        return [
            Commit.read(store, make_commit_key(index))
            for index in range(find_newest_commit_number(store) + 1)
        ]

    def get_logs(self):
        return "".join(
            f"--- {name}\n{self.kubelet.containers[name].log[-3000:]}" for name in self.get_started_pods(None)
        )

    def close(self):
        for process in self.commands:
            process.kill()
            process.wait()
        self.plane.run_helm("uninstall", "coldfold", f"--namespace={self.namespace}")


def parse_json_lines(log):
    """Decode every line as JSON, except the JVM's startup warnings."""
    return [json.loads(line) for line in log.splitlines() if line not in JVM_STARTUP_WARNINGS]

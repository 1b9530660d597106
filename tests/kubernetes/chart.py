"""Renders the chart with no cluster."""

import json
import os
import subprocess
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

from tests.servers.tools import get_tool_path

CHART = Path(__file__).resolve().parents[2] / "helm" / "coldfold"
REQUIRED = {"repository": "s3://backups/coldfold", "image": {"repository": "example.invalid/coldfold"}}


def run_helm(*arguments, values=None):
    with TemporaryDirectory() as home:
        return subprocess.run(
            [get_tool_path("helm"), *arguments, "--values=-"],
            input=json.dumps(values or {}),
            env={"KUBECONFIG": os.devnull, "HOME": home},
            capture_output=True,
            text=True,
        )


def render(*arguments, release="coldfold", **values):
    """The objects, by kind and name."""
    result = run_helm("template", release, CHART, "--namespace=backups", *arguments, values=REQUIRED | values)
    assert result.returncode == 0, result.stderr
    return {
        (manifest["kind"], manifest["metadata"]["name"]): manifest
        for manifest in yaml.safe_load_all(result.stdout)
        if manifest
    }


def get_executor_template(objects):
    return yaml.safe_load(objects["ConfigMap", "coldfold-spark"]["data"]["executor-pod.yaml"])


def get_job_template(objects, command):
    return objects["CronJob", f"coldfold-{command}"]["spec"]["jobTemplate"]["spec"]["template"]


def wait_until(condition, describe_state=lambda: "", timeout_seconds=240):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out\n{describe_state()}"
        time.sleep(0.1)
    return value

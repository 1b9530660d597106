"""Starts, follows and lists the runs of the chart's CronJobs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

import msgspec

from coldfold_common.errors import ColdfoldError, TransientError
from coldfold_jobs.kubernetes.client import Cluster, GoneError
from coldfold_jobs.kubernetes.objects import COMPONENT_LABEL, Job, Pod
from coldfold_storage.runtime import MINUTE, Runtime

POLL_SECONDS = 1.0
OUTAGE_SECONDS = 5 * MINUTE
"""How long the API may be unavailable, as during an upgrade, before following stops. The Job continues."""
NO_POD_SECONDS = 30.0

type JobRunState = Literal["pending", "running", "done", "done with problems", "gave way", "failed"]


class ClusterJobResult(msgspec.Struct):
    """How a Job ended. `failure` is the reason if Kubernetes counts it as failed."""

    job: str
    exit_code: int
    failure: str | None


def start_job(cluster: Cluster, command: str) -> str:
    """Create a Job and return its name. The CronJob owns it, so its history limits and alerts apply."""
    for cron_job in cluster.list_cron_jobs():
        parent, template = cron_job.metadata, cron_job.spec.job_template
        if parent.labels.get(COMPONENT_LABEL) == command:
            owner = {"apiVersion": "batch/v1", "kind": "CronJob", "name": parent.name, "uid": parent.uid}
            metadata = template.metadata | {
                "generateName": f"{parent.name}-now-",
                "ownerReferences": [owner | {"controller": True}],
            }
            body = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": template.spec}
            return cluster.create_job(body).metadata.name
    raise ColdfoldError(f"no CronJob for {command}: set jobs.{command}.enabled in the chart's values")


def _get_job_result(job: Job, pods: list[Pod]) -> ClusterJobResult | None:
    """Return the result of `job`, or None while it runs. `pods` are its pods, oldest first."""
    if (condition := job.final_condition) is None:
        return None
    name = job.metadata.name
    if condition.type == "Complete":
        succeeded = (pod.exit_code for pod in pods if pod.status.phase == "Succeeded")
        return ClusterJobResult(name, next(succeeded, 0) or 0, None)
    terminated = pods[-1].state.terminated if pods else None
    suffix = " (it ran out of memory)" if terminated and terminated.reason == "OOMKilled" else ""
    exit_code = pods[-1].exit_code if terminated and terminated.exit_code else None
    return ClusterJobResult(name, exit_code or 1, f"{condition.message or condition.reason}{suffix}")


@dataclass
class JobFollower:
    """Polls a Job until it ends, and passes each log line to `show_line` once."""

    cluster: Cluster
    job: str
    runtime: Runtime
    show_line: Callable[[str], None]
    warn: Callable[[str], None]
    _last_timestamps: dict[str, str] = field(default_factory=dict)
    _finished_pods: set[str] = field(default_factory=set)
    _warnings: set[str] = field(default_factory=set)

    def follow(self) -> ClusterJobResult:
        """Show the logs of all the Job's pods, since a failed or evicted pod is replaced."""
        start_time = response_time = self.runtime.now()
        while True:
            try:
                job, pods = self.cluster.get_job(self.job), self.cluster.list_pods(self.job)
            except GoneError:
                raise ColdfoldError(f"Job {self.job} was deleted before its end was seen") from None
            except TransientError as error:
                if self.runtime.now() - response_time > OUTAGE_SECONDS:
                    raise TransientError(f"{error}; Job {self.job} may still be running") from error
            else:
                for pod in pods:
                    self._show_pod(pod)
                if result := _get_job_result(job, pods):
                    return result
                response_time = self.runtime.now()
                if not (pods or self._last_timestamps) and response_time - start_time > NO_POD_SECONDS:
                    self._warn_once(f"there is no pod yet: `kubectl describe job {self.job}` shows the cause")
            self.runtime.sleep(POLL_SECONDS)

    def _show_pod(self, pod: Pod) -> None:
        name = pod.metadata.name
        if pod.status.phase == "Pending":
            if pod.pending_reason:
                self._warn_once(f"pod {name} is waiting: {pod.pending_reason}")
        elif name not in self._finished_pods:
            if pod.status.phase in ("Succeeded", "Failed"):
                self._finished_pods.add(name)
            try:
                self._show_new_lines(name)
            except ColdfoldError as error:
                self._warn_once(f"cannot read the log of pod {name}: {error}")

    def _show_new_lines(self, pod: str) -> None:
        """Show the lines after the last one shown. The kubelet's fixed-width timestamps compare as text."""
        last_timestamp, has_output = self._last_timestamps.setdefault(pod, ""), False
        with suppress(GoneError):
            try:
                for timestamp, line in self.cluster.stream_log(pod):
                    has_output = True
                    if timestamp > last_timestamp:
                        self._last_timestamps[pod] = timestamp
                        self.show_line(line)
            except TransientError:
                # A connection that broke or timed out is reopened at the next poll.
                if not has_output or pod in self._finished_pods:
                    raise

    def _warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.warn(message)


class RunView(msgspec.Struct):
    """One Job of a CronJob."""

    job: str
    created: datetime
    state: JobRunState
    exit_code: int | None = None
    detail: str | None = None


class ScheduleView(msgspec.Struct):
    """One CronJob. `runs` are the Jobs that Kubernetes still retains, newest first."""

    command: str
    schedule: str
    time_zone: str | None
    suspended: bool
    last_success: datetime | None
    runs: list[RunView]


class ExecutorView(msgspec.Struct):
    """One Spark executor pod."""

    pod: str
    job: str | None
    phase: str
    node: str | None
    detail: str | None


class ClusterOverview(msgspec.Struct):
    """The result of `coldfold cluster status`."""

    namespace: str
    schedules: list[ScheduleView]
    executors: list[ExecutorView]


def gather_overview(cluster: Cluster, states: dict[int, JobRunState] | None = None) -> ClusterOverview:
    """List the schedules, runs and executors. `states` maps a completed Job's exit code to its state."""
    cron_jobs, jobs, pods = cluster.list_cron_jobs(), cluster.list_jobs(), cluster.list_pods()
    runs = [(job.metadata.owner, _make_run_view(job, pods, states or {})) for job in reversed(jobs)]
    schedules = [
        ScheduleView(
            command=cron_job.metadata.labels.get(COMPONENT_LABEL, cron_job.metadata.name),
            schedule=cron_job.spec.schedule,
            time_zone=cron_job.spec.time_zone,
            suspended=cron_job.spec.suspend,
            last_success=cron_job.status.last_successful_time,
            runs=[run for owner, run in runs if owner == cron_job.metadata.name],
        )
        for cron_job in cron_jobs
    ]
    jobs_by_driver = {pod.metadata.name: pod.metadata.owner for pod in pods}
    executors = [
        ExecutorView(
            pod=pod.metadata.name,
            job=jobs_by_driver.get(pod.metadata.owner or ""),
            phase=pod.status.phase,
            node=pod.spec.node_name,
            detail=pod.pending_reason,
        )
        for pod in pods
        if pod.metadata.labels.get(COMPONENT_LABEL) == "executor"
    ]
    return ClusterOverview(cluster.namespace, schedules, executors)


def _make_run_view(job: Job, all_pods: list[Pod], states: dict[int, JobRunState]) -> RunView:
    name, created = job.metadata.name, job.metadata.creation_timestamp
    pods = [pod for pod in all_pods if pod.metadata.owner == name]
    if result := _get_job_result(job, pods):
        state = "failed" if result.failure else states.get(result.exit_code, "done")
        return RunView(name, created, state, result.exit_code, result.failure)
    if pods and pods[-1].status.phase != "Pending":
        return RunView(name, created, "running")
    return RunView(name, created, "pending", detail=pods[-1].pending_reason if pods else None)

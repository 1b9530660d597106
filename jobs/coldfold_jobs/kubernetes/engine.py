"""The Spark engine in a driver pod of the Helm chart, and its settings."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
lazy from py4j.protocol import Py4JError

from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_jobs.engines.base import Message, Stage
from coldfold_jobs.engines.spark import JAVA_OPTIONS, TASKS_PER_PARTITION, SparkEngine, SparkSettings
from coldfold_jobs.report import log
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import MINUTE

EXECUTOR_POLL_SECONDS = 2.0

_PositiveInt = Annotated[int, msgspec.Meta(ge=1)]

# Driver and executors run one image, so this path is valid for both.
_LOG_SETTINGS = Path(__file__).with_name("log4j2.properties").as_uri()
_JAVA_OPTIONS = f"{JAVA_OPTIONS} -Dlog4j2.configurationFile={_LOG_SETTINGS}"

_SETTINGS = {
    # When a spot node gets an interruption notice, its executor migrates its shuffle files to the others.
    "spark.decommission.enabled": "true",
    "spark.storage.decommission.enabled": "true",
    "spark.storage.decommission.shuffleBlocks.enabled": "true",
    "spark.storage.decommission.rddBlocks.enabled": "false",
    # The default, 30 seconds, is the entire notice period of some providers.
    "spark.storage.decommission.replicationReattemptInterval": "3s",
    # A node lost without notice has its shuffle files recomputed. Repeated losses must not fail the job.
    "spark.executor.failuresValidityInterval": "10min",
    "spark.stage.maxConsecutiveAttempts": "12",
    "spark.task.maxFailures": "8",
    # Later steps of a job may need more executors than its first, or none for hours.
    "spark.dynamicAllocation.enabled": "true",
    "spark.dynamicAllocation.shuffleTracking.enabled": "true",
    "spark.cleaner.periodicGC.interval": "2min",
    # Tasks may start on the first executor: the number of partitions does not depend on the executor count.
    "spark.scheduler.minRegisteredResourcesRatio": "0",
    "spark.authenticate": "true",
    "spark.network.crypto.enabled": "true",
    "spark.network.crypto.authEngineVersion": "2",
    # So that the driver's role needs nothing but pods.
    "spark.kubernetes.executor.disableConfigMap": "true",
    "spark.kubernetes.driver.service.deleteOnTermination": "false",
    "spark.kubernetes.driver.ownPersistentVolumeClaim": "false",
    "spark.kubernetes.driver.reusePersistentVolumeClaim": "false",
    "spark.driver.defaultJavaOptions": _JAVA_OPTIONS,
    "spark.executor.defaultJavaOptions": _JAVA_OPTIONS,
}


class ExecutorSettings(msgspec.Struct, frozen=True):
    """The executor limits and extra Spark settings from the chart's executors.json."""

    min: _PositiveInt
    max: _PositiveInt
    cores: _PositiveInt
    wait_minutes: Annotated[float, msgspec.Meta(gt=0)]
    settings: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")

    def choose_count(self, task_count: int) -> int:
        """Return the executor count that gives each core one partition, as dynamic allocation does later."""
        return max(self.min, min(self.max, -(-task_count // (self.cores * TASKS_PER_PARTITION))))


class DriverPod(NamedTuple):
    """The pod that runs this driver. `directory` is the mount of the chart's Spark configuration."""

    name: str
    address: str
    master: str
    directory: Path
    executors: ExecutorSettings

    def build_spark_settings(self, task_count: int) -> SparkSettings:
        """Return the settings for `task_count` tasks. The chart's settings take precedence."""
        executors, count = self.executors, self.executors.choose_count(task_count)
        pod_settings = {
            "spark.driver.host": _format_host(self.address),
            # Makes this pod the executors' owner, so that they are deleted with it.
            "spark.kubernetes.driver.pod.name": self.name,
            "spark.kubernetes.executor.podTemplateFile": self.directory / "executor-pod.yaml",
            "spark.authenticate.secret.file": self.directory / "secret",
            "spark.executor.cores": executors.cores,
            "spark.default.parallelism": count * executors.cores,
            "spark.dynamicAllocation.initialExecutors": count,
            "spark.dynamicAllocation.minExecutors": executors.min,
            "spark.dynamicAllocation.maxExecutors": executors.max,
        }
        return _SETTINGS | {name: str(value) for name, value in pod_settings.items()} | executors.settings


def load_driver_pod() -> DriverPod:
    """Read the variables and the executors.json that the chart gives to a driver pod."""
    host, port = map(_require_variable, ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT"))
    file = Path(_require_variable("COLDFOLD_SPARK_DIR"), "executors.json")
    try:
        executors = msgspec.json.decode(file.read_bytes(), type=ExecutorSettings)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{file}: {error}") from error
    name, address = _require_variable("COLDFOLD_POD_NAME"), _require_variable("SPARK_LOCAL_IP")
    return DriverPod(name, address, f"k8s://https://{_format_host(host)}:{port}", file.parent, executors)


def _require_variable(name: str) -> str:
    if value := os.environ.get(name):
        return value
    raise UsageError(
        f"--master k8s works only in the Helm chart's pods ({name} is not set): "
        "start one with `coldfold cluster run`"
    )


def _format_host(address: str) -> str:
    return f"[{address}]" if ":" in address else address


class KubernetesEngine(SparkEngine):
    """Runs stages in executor pods. It fails if none runs for `wait_minutes`, which releases the lease."""

    def __init__(self) -> None:
        self._pod = load_driver_pod()
        super().__init__(self._pod.master, self._build_and_log_settings)

    def _build_and_log_settings(self, task_count: int) -> SparkSettings:
        count = self._pod.executors.choose_count(task_count)
        fields = {"tasks": task_count, "executors": count}
        log.info("starting Spark (tasks: %d, executors: %d)", task_count, count, extra={"fields": fields})
        return self._pod.build_spark_settings(task_count)

    def run(self, repository: Repository, inputs: Sequence[Message], stages: Sequence[Stage]) -> list[Any]:
        runtime, wait_minutes = repository.runtime, self._pod.executors.wait_minutes
        context = self.start(max(stage.task_count for stage in stages))
        tracker, last_seen, has_timed_out = context.statusTracker(), runtime.now(), False

        def poll_executors() -> None:
            nonlocal last_seen, has_timed_out
            with suppress(Py4JError, ConnectionError):  # Spark may be stopping.
                if len(tracker.getExecutorInfos()) > 1:  # The list includes the driver.
                    last_seen = runtime.now()
                elif runtime.now() - last_seen > wait_minutes * MINUTE:
                    has_timed_out = True
                    context.cancelAllJobs()

        stop_watching = runtime.run_periodically(poll_executors, EXECUTOR_POLL_SECONDS)
        try:
            return super().run(repository, inputs, stages)
        except ColdfoldError:
            if not has_timed_out:
                raise
            raise ColdfoldError(
                f"no executor ran for {wait_minutes:g} minutes, so the job stopped and changed nothing: "
                "check the spot capacity, and executors.spot in the chart's values"
            ) from None
        finally:
            stop_watching()

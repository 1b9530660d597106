"""Runs stages on Spark, which schedules, retries and shuffles whole arrays as opaque values.

Tasks reach the bucket through `coldfold_storage`, so Spark needs no Hadoop connector and downloads no jars.
"""

import importlib.util
import math
import os
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

lazy import pyspark
lazy from py4j.protocol import Py4JError
lazy from pyspark import SparkContext

from coldfold_common.errors import ColdfoldError, make_missing_extra_error
from coldfold_jobs.engines.base import Message, Stage
from coldfold_jobs.engines.routing import filter_by_type
from coldfold_jobs.engines.spark_tasks import raise_task_error, run_partition
from coldfold_storage.repository import Repository
from coldfold_storage.store.locations import is_filesystem_location
from coldfold_storage.store.metered import StoreUsage

SparkSettings = Mapping[str, str]

TASKS_PER_PARTITION = 4
"""A Spark task costs tens of milliseconds, so it runs several stage tasks and buffers their messages."""

# The JVM only copies bytes, so its optimising compiler and concurrent collector cost more than they save.
JAVA_OPTIONS = "-XX:TieredStopAtLevel=1 -XX:+UseParallelGC"
_SETTINGS = {
    "spark.driver.defaultJavaOptions": JAVA_OPTIONS,
    "spark.executor.defaultJavaOptions": JAVA_OPTIONS,
    "spark.app.name": "coldfold",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "ERROR",
    # Fingerprints do not compress.
    "spark.shuffle.compress": "false",
    "spark.shuffle.spill.compress": "false",
    # With these a task writes its shuffle file once, not a file for each partition that it then copies.
    "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
    "spark.kryoserializer.buffer.max": "1g",
    "spark.shuffle.sort.bypassMergeThreshold": "0",
    "spark.driver.memory": "2g",
    "spark.shuffle.file.buffer": "256k",
    "spark.buffer.size": str(1 << 20),
    "spark.python.unix.domain.socket.enabled": "true",
    "spark.python.daemon.module": "coldfold_jobs.engines.spark_daemon",
    "spark.locality.wait": "0",
    # Spark starts the daemon with `python -m`, which would import modules from the working directory.
    "spark.executorEnv.PYTHONSAFEPATH": "1",
    "spark.executorEnv.OPENBLAS_NUM_THREADS": "1",
    # Workers keep the memory that they free: faulting it in again for each array is slow.
    "spark.executorEnv.MALLOC_MMAP_MAX_": "0",
    "spark.executorEnv.MALLOC_TRIM_THRESHOLD_": str(1 << 30),
    "spark.executorEnv.MALLOC_ARENA_MAX": "1",
    "spark.executorEnv.ARROW_DEFAULT_MEMORY_POOL": "system",
}


class SparkEngine:
    """An engine that starts Spark on first use, so that a job without work requests no executors.

    `settings` maps the size of the first pipeline, in full-sized tasks, to additional Spark settings.
    """

    def __init__(
        self, master: str = "local[*]", settings: Callable[[int], SparkSettings] = lambda _: {}
    ) -> None:
        if importlib.util.find_spec("pyspark") is None:
            raise make_missing_extra_error("spark", "--engine spark")
        java_home = os.environ.get("JAVA_HOME")
        if not shutil.which("java", path=os.path.join(java_home, "bin") if java_home else None):
            raise ColdfoldError(
                "--engine spark needs Java 25: install it and set JAVA_HOME, or use --engine local"
            )
        self._master = master
        self._settings = settings
        self._context: SparkContext | None = None

    def start(self, task_count: int) -> SparkContext:
        """Return the Spark context, starting it for `task_count` tasks if necessary."""
        if self._context is None:
            self._context = _start_context(self._master, {**_SETTINGS, **self._settings(task_count)})
        return self._context

    def close(self) -> None:
        """Stop Spark if it was started."""
        if self._context is not None:
            self._context.stop()
            self._context = None

    def run(self, repository: Repository, inputs: Sequence[Message], stages: Sequence[Stage]) -> list[Any]:
        task_counts = [_count_full_tasks(stage, repository.config.bucket_entries) for stage in stages]
        context = self.start(max(task_counts))
        location = repository.location
        if is_filesystem_location(location) and "://" not in location:
            location = os.path.abspath(location)
        broadcast = context.broadcast((location, repository.config, stages))
        try:
            messages = context.parallelize(inputs, _count_partitions(context, stages[0], task_counts[0]))
            for stage_index, stage in enumerate(stages):
                if stage_index:
                    partition_count = _count_partitions(context, stage, task_counts[stage_index])
                    messages = messages.partitionBy(partition_count, abs)
                messages = messages.mapPartitionsWithIndex(partial(run_partition, broadcast, stage_index))
            results = [payload for _, payload in messages.collect()]
        except Py4JError as error:
            raise_task_error(str(error))
        finally:
            broadcast.unpersist()
        repository.metered.add(sum(filter_by_type(StoreUsage, results), StoreUsage()))
        return [result for result in results if not isinstance(result, StoreUsage)]


def _count_full_tasks(stage: Stage, task_blocks: int) -> int:
    if stage.block_count is None:
        return stage.task_count
    return min(stage.task_count, math.ceil(stage.block_count / task_blocks))


def _count_partitions(context: SparkContext, stage: Stage, full_task_count: int) -> int:
    cores = context.defaultParallelism
    return min(stage.task_count, cores * math.ceil(full_task_count / (cores * TASKS_PER_PARTITION)))


def _start_context(master: str, settings: SparkSettings) -> SparkContext:
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    # If SPARK_HOME is unset, PySpark first looks for an installation in the parent of the working directory.
    os.environ.setdefault("SPARK_HOME", pyspark.__path__[0])
    if master.startswith("local"):
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
        # Needed to start separate executor processes on this host.
        os.environ.setdefault("SPARK_SCALA_VERSION", "2.13")
    try:
        return pyspark.SparkContext(master, conf=pyspark.SparkConf().setAll(list(settings.items())))
    except (Py4JError, pyspark.errors.PySparkException) as error:
        cause = " ".join(str(error).split("\n\tat ")[0].split())
        raise ColdfoldError(
            f"Spark did not start with --master {master} (it needs Java 25): {cause}"
        ) from error

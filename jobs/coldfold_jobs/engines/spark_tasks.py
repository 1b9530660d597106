"""Runs a stage's tasks in Spark's Python workers, and carries their errors back to the driver."""

import gc
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NoReturn

lazy from pyspark import Broadcast

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_jobs.engines.base import DRIVER_DESTINATION, Message, Stage
from coldfold_storage.config import Config
from coldfold_storage.repository import open_repository
from coldfold_storage.store.locations import open_backend

_open_cached_backend = lru_cache(open_backend)


def run_partition(
    broadcast: Broadcast[tuple[str, Config, Sequence[Stage]]],
    stage_index: int,
    partition: int,
    messages: Iterable[Message],
) -> Iterator[Message]:
    """Run the tasks of one partition.

    Messages for the driver get the shuffle key `DRIVER_DESTINATION - partition`, and later stages forward
    them. Spark replaces the shuffle output of a retried task, so each arrives once.
    """
    location, config, stages = broadcast.value
    if not gc.get_freeze_count():
        # PySpark calls `gc.collect()` after every task. This excludes the objects of imported modules.
        gc.freeze()
    payloads: dict[int, list[Any]] = defaultdict(list)
    for task_index, payload in messages:
        if task_index < 0:
            yield task_index, payload
        else:
            payloads[task_index].append(payload)
    stage, result_key = stages[stage_index], DRIVER_DESTINATION - partition
    try:
        repository = open_repository(location, backend=_open_cached_backend(location), config=config)
        for task_index in sorted(payloads):
            for destination, payload in stage.run(repository, task_index, payloads.pop(task_index)):
                yield (result_key if destination == DRIVER_DESTINATION else destination), payload
    except (ColdfoldError, OSError) as error:
        kind = "damage" if isinstance(error, DamageError) else "failure"
        raise RuntimeError(f"<coldfold {kind}> {error}") from None
    yield result_key, repository.metered.usage


def raise_task_error(spark_message: str) -> NoReturn:
    """Raise the error of a failed task, which Spark reports only as text inside its tracebacks."""
    match = re.search(r"<coldfold (damage|failure)> (.*)", spark_message)
    if match:
        raise (DamageError if match[1] == "damage" else ColdfoldError)(match[2]) from None
    causes = re.findall(r"^:? ?([\w.]*(?:Error|Exception): .*)", spark_message, re.MULTILINE)
    cause = " / ".join(causes[:2]) or " ".join(spark_message.split())
    raise ColdfoldError(f"the Spark job failed, and nothing was changed: {cause}")

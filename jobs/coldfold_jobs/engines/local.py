"""Runs stages on threads in this process. Shuffles spill to temporary files, which bounds memory."""

import pickle
import tempfile
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from coldfold_common.errors import ColdfoldError
from coldfold_jobs.engines.base import DRIVER_DESTINATION, Message, Stage
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import Runtime

EXCHANGE_MEMORY_BYTES = 48 << 20
MAX_THREADS = 8
_MAX_SPILL_FILES = 64
"""Consecutive tasks share a file, so that disk space and page cache are released while a stage runs."""


class _SpillFile:
    """A temporary file that is deleted once every payload in it has been read."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        self._unread_count = 0

    def write(self, payload: Any) -> _SpilledPayload:
        # Arrays stay out of the pickle, which would copy them both ways.
        arrays: list[pickle.PickleBuffer] = []
        pickled = pickle.dumps(payload, pickle.HIGHEST_PROTOCOL, buffer_callback=arrays.append)
        with self._lock:
            self._unread_count += 1
            offset = self._file.tell()
            return _SpilledPayload(self, offset, [self._file.write(pickled), *map(self._file.write, arrays)])

    def read(self, payload: _SpilledPayload) -> Any:
        _, offset, sizes_bytes = payload
        pickled, *arrays = buffers = [np.empty(size_bytes, np.uint8) for size_bytes in sizes_bytes]
        with self._lock:
            self._file.seek(offset)
            read_bytes = sum(self._file.readinto(buffer.data) for buffer in buffers)
            if read_bytes != sum(sizes_bytes):
                raise ColdfoldError(f"read {read_bytes} bytes from a spill file, expected {sum(sizes_bytes)}")
            self._unread_count -= 1
            if not self._unread_count:
                self._file.close()
        return pickle.loads(pickled.data, buffers=arrays)

    def close(self) -> None:
        self._file.close()


class _SpilledPayload(NamedTuple):
    spill: _SpillFile
    offset: int
    sizes_bytes: list[int]


class _Exchange:
    """The messages for one stage. All are sent before any is received."""

    def __init__(self, memory_bytes: int, task_count: int) -> None:
        self._free_bytes = memory_bytes
        self.payloads: dict[int, list[Any]] = defaultdict(list)
        self._lock = threading.Lock()
        self._tasks_per_spill = task_count // _MAX_SPILL_FILES + 1
        self._spills: dict[int, _SpillFile] = defaultdict(_SpillFile)

    def send(self, task_index: int, payload: Any) -> None:
        self._free_bytes -= _count_array_bytes(payload)
        if self._free_bytes < 0:
            with self._lock:
                spill = self._spills[task_index // self._tasks_per_spill]
            payload = spill.write(payload)
        with self._lock:
            self.payloads[task_index].append(payload)

    def receive(self, task_index: int) -> list[Any]:
        payloads = self.payloads.pop(task_index)
        return [item.spill.read(item) if isinstance(item, _SpilledPayload) else item for item in payloads]

    def close(self) -> None:
        for spill in self._spills.values():
            spill.close()


def _count_array_bytes(payload: Any) -> int:
    if isinstance(payload, tuple):
        return sum(map(_count_array_bytes, payload))
    return int(getattr(payload, "nbytes", 0))


class LocalEngine:
    """An engine that keeps up to `exchange_memory_bytes` of each shuffle in memory."""

    def __init__(self, runtime: Runtime, exchange_memory_bytes: int = EXCHANGE_MEMORY_BYTES) -> None:
        self._runtime = runtime
        self._exchange_memory_bytes = exchange_memory_bytes

    def run(self, repository: Repository, inputs: Sequence[Message], stages: Sequence[Stage]) -> list[Any]:
        results: list[Any] = []

        def run_task(stage: Stage, source: _Exchange, sink: _Exchange, task_index: int) -> None:
            for destination, payload in stage.run(repository, task_index, source.receive(task_index)):
                if destination == DRIVER_DESTINATION:
                    results.append(payload)
                else:
                    sink.send(destination, payload)

        with ExitStack() as cleanup:
            exchanges = [
                cleanup.enter_context(closing(_Exchange(self._exchange_memory_bytes, task_count)))
                for task_count in (*(stage.task_count for stage in stages), 0)
            ]
            for message in inputs:
                exchanges[0].send(*message)
            for stage, source, sink in zip(stages, exchanges, exchanges[1:], strict=False):
                threads = min(self._runtime.count_cores(), MAX_THREADS)
                run_stage_task = partial(run_task, stage, source, sink)
                list(self._runtime.map(run_stage_task, sorted(source.payloads), threads))
                source.close()
        return results

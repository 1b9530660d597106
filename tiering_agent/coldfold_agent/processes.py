"""Runs task functions inline or in worker processes.

With many small files, threads mostly wait for the interpreter lock. `multiprocessing` does not fit: forking
is unsafe beside threads, and its other start methods import the whole command again and leave workers running
when the parent is killed. A worker here exits when its pipe closes.
"""

import importlib
import os
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import IO, Any, Self, get_type_hints

from msgspec import Raw, msgpack

from coldfold_common.errors import ColdfoldError
from coldfold_storage.runtime import Runtime

MIN_FILES_PER_TASK = 32
"""A task with fewer files spends its time in libraries that release the interpreter lock."""
MIN_FILES_TO_START = 3000
"""About as many files as one thread processes while a worker starts."""
MAX_PROCESSES = 4
"""The parent process cannot keep more workers busy."""
_LENGTH_PREFIX = struct.Struct("<Q")
_WORKER_SCRIPT = "import sys; sys.path += sys.argv[1:]; import coldfold_agent.processes as p; p.serve_tasks()"
_WORKER_PACKAGES = ("coldfold_agent", "coldfold_common", "coldfold_storage", "msgspec")


class TaskExecutor:
    """Runs tasks on the calling thread or in workers, which start on demand and inherit `descriptors`.

    Thread-safe. Exiting the context manager kills the workers.
    """

    def __init__(self, runtime: Runtime, descriptors: Sequence[int] = ()) -> None:
        self._is_multicore = runtime.count_cores() > 1
        self._descriptors = descriptors
        self._file_count = 0
        self._semaphore = threading.Semaphore(MAX_PROCESSES)
        self._idle_workers: list[subprocess.Popen[bytes]] = []
        self._workers: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.kill()
            with suppress(BrokenPipeError), worker:
                pass

    def should_use_worker(self, file_count: int) -> bool:
        """Return True if a task of a few MiB in `file_count` files is faster in a worker.

        Call it once for each task: the files count towards MIN_FILES_TO_START.
        """
        if file_count <= MIN_FILES_PER_TASK:
            return False
        self._file_count += file_count
        return self._is_multicore and self._file_count > MIN_FILES_TO_START

    def run[Request, Result](
        self, function: Callable[[Request], Result], request: Request, *, in_worker: bool
    ) -> Result:
        """Return `function(request)`.

        `function` must be defined at module level, be annotated with types that msgspec can encode, and
        report failures in its result: an exception terminates a worker.
        """
        return self._run_in_worker(function, request) if in_worker else function(request)

    def _run_in_worker[Request, Result](
        self, function: Callable[[Request], Result], request: Request
    ) -> Result:
        with self._semaphore:
            worker = self._acquire_worker()
            assert worker.stdin and worker.stdout
            with suppress(BrokenPipeError):
                _send_message(worker.stdin, (function.__module__, function.__name__, request))
            if not (encoded := _receive_message(worker.stdout)):
                raise ColdfoldError(
                    f"a worker process ended with status {worker.wait()}: run the command again"
                )
            self._idle_workers.append(worker)
        result: Result = _get_decoders(function)[1].decode(encoded)
        return result

    def _acquire_worker(self) -> subprocess.Popen[bytes]:
        with suppress(IndexError):
            return self._idle_workers.pop()
        variables = [name for name in os.environ if name.startswith(("PYTHON", "LD_"))]
        worker = subprocess.Popen(
            [sys.executable, "-P", "-S", "-c", _WORKER_SCRIPT, *_get_worker_import_path()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={name: os.environ[name] for name in variables if name != "PYTHONPATH"},
            pass_fds=self._descriptors,
            process_group=0,  # Ctrl-C must reach only the parent, which shuts down in order.
        )
        self._workers.append(worker)
        return worker


def serve_tasks() -> None:
    """Run a worker: execute the tasks on standard input until it closes."""
    with suppress(BrokenPipeError), open(1, "wb") as output:
        while encoded := _receive_message(sys.stdin.buffer):
            module, name, request = msgpack.decode(encoded, type=tuple[str, str, Raw])
            function = getattr(importlib.import_module(module), name)
            _send_message(output, function(_get_decoders(function)[0].decode(request)))


def _get_worker_import_path() -> list[str]:
    """Return `sys.path` without the working directory, unless the worker's packages are installed there."""
    installed = {os.path.realpath(f"{sys.modules[name].__path__[0]}/..") for name in _WORKER_PACKAGES}
    excluded: set[str] = set()
    with suppress(FileNotFoundError):
        excluded = {os.getcwd()} - installed
    return [path for path in sys.path if os.path.isabs(path) and os.path.realpath(path) not in excluded]


@cache
def _get_decoders(function: Callable[[Any], Any]) -> list[msgpack.Decoder[Any]]:
    """Return the decoders of the request and of the result of `function`."""
    return [msgpack.Decoder(annotation) for annotation in get_type_hints(function).values()]


def _send_message(pipe: IO[bytes], message: object) -> None:
    encoded = msgpack.encode(message)
    pipe.write(_LENGTH_PREFIX.pack(len(encoded)))
    pipe.write(encoded)
    pipe.flush()


def _receive_message(pipe: IO[bytes]) -> bytes:
    """Return the next encoded message, or b"" if the pipe is closed."""
    prefix = pipe.read(_LENGTH_PREFIX.size)
    length = _LENGTH_PREFIX.unpack(prefix)[0] if len(prefix) == _LENGTH_PREFIX.size else 0
    encoded = pipe.read(length)
    return encoded if len(encoded) == length else b""

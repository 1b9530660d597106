"""Locks that keep two runs on one host from repeating work. Correctness does not depend on them."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO

import xxhash

from coldfold_agent.agent import Agent
from coldfold_agent.state_directory import create_system_directory
from coldfold_common.errors import BusyError, ColdfoldError

_HEARTBEAT_SECONDS = 1.0
_MAX_MISSED_HEARTBEATS = 5


@contextmanager
def acquire_tick_lock(agent: Agent, set_names: Iterable[str]) -> Iterator[None]:
    """Lock the combination `set_names`. Raise BusyError if another `tick` has it."""
    name = xxhash.xxh64_hexdigest("\0".join(sorted(set_names)).encode())
    with (create_system_directory(agent) / f"tick.{name}.lock").open("ab") as lock:
        if not _try_lock(lock):
            raise BusyError("an earlier `coldfold tick` is still running")
        yield


@contextmanager
def acquire_upload_lock(agent: Agent) -> Iterator[bool]:
    """Wait for another upload of this system unless its heartbeat stops. Yield True if there was one."""
    runtime, has_waited = agent.repository.runtime, False
    with ExitStack() as stack:
        with suppress(OSError, ColdfoldError):
            path = create_system_directory(agent) / "upload.lock"
            lock = stack.enter_context(path.open("ab"))
            last_mtime_ns = missed = 0
            while missed < _MAX_MISSED_HEARTBEATS and not _try_lock(lock):
                if not has_waited:
                    agent.progress.warn("waiting for another upload of this system")
                has_waited, mtime_ns = True, os.fstat(lock.fileno()).st_mtime_ns
                last_mtime_ns, missed = mtime_ns, missed + 1 if mtime_ns == last_mtime_ns else 0
                runtime.sleep(_HEARTBEAT_SECONDS)

            def send_heartbeat() -> None:
                with suppress(OSError):
                    os.utime(path)

            stack.callback(runtime.run_periodically(send_heartbeat, _HEARTBEAT_SECONDS))
        yield has_waited


def _try_lock(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

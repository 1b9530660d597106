"""Provides standard input and a command's output as stream sources."""

import fcntl
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from coldfold_agent.environment import PASSPHRASE_VARIABLES
from coldfold_agent.submit.request import ReadBytes, StreamSource
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_common.units import parse_duration

COMMAND_TIMEOUT = "1h"
"""How long a command may run without writing output, unless the user sets another timeout."""
_PIPE_BYTES = 1 << 20
_TERMINATION_GRACE_SECONDS = 5.0
_MAX_POLL_MILLISECONDS = (1 << 31) - 1


def make_stdin_source(name: str) -> StreamSource:
    """Return standard input as a source that is saved as the file `name`."""
    if not sys.stdin:
        raise UsageError("--stdin needs a standard input, and it is closed")

    @contextmanager
    def open_stream() -> Iterator[ReadBytes]:
        # A parent may have left it non-blocking, and a short read would then look like the end.
        os.set_blocking(sys.stdin.fileno(), True)
        yield _make_pipe_reader(sys.stdin.buffer)

    return StreamSource(name, open_stream)


def make_command_source(name: str, command: Sequence[str], timeout: str = COMMAND_TIMEOUT) -> StreamSource:
    """Return the output of `command`, which is terminated if it writes nothing for `timeout`."""
    timeout_seconds = parse_duration(timeout)
    if timeout_seconds <= 0:
        raise UsageError(
            f"the command timeout is {timeout!r}; it must be positive, such as {COMMAND_TIMEOUT}"
        )
    if not command:
        raise UsageError("name the command to run, such as: --stdin-from-command -- pg_dumpall")

    @contextmanager
    def open_stream() -> Iterator[ReadBytes]:
        read_end, write_end = os.pipe()
        with open(read_end, "rb", buffering=0) as output:
            try:
                # A session of its own lets all its processes be signalled, but has no terminal, which sudo
                # and ssh need for their prompts in an interactive run.
                producer = subprocess.Popen(
                    command,
                    stdout=write_end,
                    env=make_child_environment(),
                    start_new_session=not _is_in_foreground(),
                )
            except OSError as error:
                raise ColdfoldError(f"cannot run {command[0]!r}: {error.strerror}") from error
            finally:
                os.close(write_end)
            try:
                yield partial(_read_with_timeout, _make_pipe_reader(output), read_end, timeout_seconds)
                return_code = producer.wait(timeout_seconds)
            except subprocess.TimeoutExpired:
                terminate_process_group(producer)
                raise ColdfoldError(
                    f"{command[0]} wrote no output for {timeout} and was terminated, so no snapshot was "
                    "made; if it needs longer, raise --command-timeout or the set's command_timeout"
                ) from None
            except BaseException:
                terminate_process_group(producer)
                raise
        if return_code:
            raise ColdfoldError(f"{command[0]} {format_return_code(return_code)}, so no snapshot was made")

    return StreamSource(name, open_stream, command)


def make_child_environment() -> dict[str, str]:
    """Return this process's environment without the passphrase variables."""
    return {name: value for name, value in os.environ.items() if name not in PASSPHRASE_VARIABLES}


def format_return_code(return_code: int) -> str:
    """Describe a child's non-zero `return_code` as a predicate, such as 'failed with exit code 1'."""
    return (
        f"was killed by signal {-return_code}" if return_code < 0 else f"failed with exit code {return_code}"
    )


def _make_pipe_reader(pipe: IO[bytes]) -> ReadBytes:
    with suppress(OSError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe.read


def terminate_process_group(leader: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM to the process group of `leader`, then SIGKILL once it exits or a grace period ends.

    If it shares this process's group, it and its descendants are signalled instead.
    """
    targets = [-leader.pid]
    with suppress(ProcessLookupError):
        if os.getpgid(leader.pid) == os.getpgrp():
            targets = list(_walk_process_tree(leader.pid))
    for signal_number in (signal.SIGTERM, signal.SIGKILL):
        for target in targets:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(target, signal_number)
        # A process that is blocked on a dead mount survives even SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            leader.wait(_TERMINATION_GRACE_SECONDS)


def _walk_process_tree(process_id: int) -> Iterator[int]:
    yield process_id
    with suppress(OSError):
        for children in Path(f"/proc/{process_id}/task").glob("*/children"):
            for child_id in children.read_text().split():
                yield from _walk_process_tree(int(child_id))


def _is_in_foreground() -> bool:
    """Return True if this process is in the foreground process group of a terminal."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _read_with_timeout(read: ReadBytes, descriptor: int, timeout_seconds: float, size_bytes: int) -> bytes:
    """Read `size_bytes`, or to the end. Raise TimeoutExpired if no byte arrives for `timeout_seconds`."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    chunks = []
    while size_bytes:
        if not poller.poll(min(timeout_seconds * 1000, _MAX_POLL_MILLISECONDS)):
            raise subprocess.TimeoutExpired("", timeout_seconds)
        if not (chunk := read(min(size_bytes, _PIPE_BYTES))):
            break
        chunks.append(chunk)
        size_bytes -= len(chunk)
    return b"".join(chunks)

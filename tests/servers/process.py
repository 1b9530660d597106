"""Starts a server on loopback, waits for it, and stops it by its process id."""

import random
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

# Below the kernel's ephemeral range, where any outgoing connection could take a port before its server does.
_unused_ports = random.SystemRandom().sample(range(12000, 32000), 2000)


def find_free_port():
    while True:
        port = _unused_ports.pop()
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port


@contextmanager
def run_server(command, log_path, is_ready, env=None, timeout_seconds=90):
    """`is_ready` is polled until it returns without an OSError."""
    with open(log_path, "wb") as log:
        process = subprocess.Popen(
            [str(argument) for argument in command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            cwd=log_path.parent,
            env=env,
        )
    try:
        deadline = time.monotonic() + timeout_seconds
        while not _succeeds(is_ready):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log_path.read_text()[-3000:]}")
            time.sleep(0.05)
        yield process
    finally:
        process.kill()
        process.wait()


def _succeeds(check):
    with suppress(OSError):
        check()
        return True
    return False


def is_listening(port):
    return lambda: socket.create_connection(("127.0.0.1", port), timeout=1).close()

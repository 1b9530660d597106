"""PySpark's worker daemon, with workers that exit silently and import nothing from the working directory.

A stopping executor closes its idle workers' sockets before it kills them. A worker that wakes in between
reports a failed task on the closed Unix socket, and PySpark would print the BrokenPipeError.
"""

import os
import socket

# Workers are forked from this process, so it must import nothing that starts a thread.
from pyspark import daemon
lazy from pyspark import worker_util

_serve_task = daemon.worker


def _serve_task_or_exit(sock: socket.socket, authenticated: bool) -> int:
    # Outside local mode PySpark would add "." to sys.path, for shipped modules. Coldfold ships none.
    worker_util.add_path = lambda path: False
    try:
        return _serve_task(sock, authenticated)
    except ConnectionError:
        # Only the executor's socket raises this far: a task's own errors are caught and sent through it.
        os._exit(0)


if __name__ == "__main__":
    daemon.worker = _serve_task_or_exit
    daemon.manager()

"""Runs a command and prints its time and memory. A child's peak counts its parent's, so this stays small."""

import glob
import os
import signal
import sys
import time
from contextlib import suppress


def sum_worker_peak_bytes(pid: int) -> int:
    """The kernel reports only the largest process of a process tree, so the others are added up here."""
    total = 0
    for path in glob.glob(f"/proc/{pid}/task/*/children"):
        with suppress(OSError), open(path) as children:
            for child in children.read().split():
                with open(f"/proc/{child}/status") as status:
                    total += sum(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    return total


if __name__ == "__main__":
    start_time = time.perf_counter()
    no_output = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    # Not os.pidfd_open, which Python builds for older kernels lack.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    pid = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=no_output, setsigmask=())
    workers_bytes = 0
    while not signal.sigtimedwait([signal.SIGCHLD], 0.2):
        workers_bytes = max(workers_bytes, sum_worker_peak_bytes(pid))
    _, status, usage = os.wait4(pid, 0)
    print(
        time.perf_counter() - start_time,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * 1024 + workers_bytes,
    )
    sys.exit(os.waitstatus_to_exitcode(status))

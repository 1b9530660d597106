"""Runs simulations in processes, because the GIL serializes their many small array operations."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

ProgressCallback = Callable[[int, int], None]


def map_in_processes[Input, Output](
    function: Callable[[Input], Output],
    tasks: Sequence[Input],
    process_count: int,
    report_progress: ProgressCallback = lambda completed, total: None,
) -> list[Output]:
    """Return `function(task)` for each of `tasks` in order, reporting progress after each."""
    results = []
    with ExitStack() as stack:
        outputs: Iterator[Output] = map(function, tasks)
        if (worker_count := min(process_count, len(tasks))) > 1:
            os.environ["PYTHONSAFEPATH"] = "1"  # Or a spawned worker imports from the working directory.
            # Workers use the default SIGINT handler, so that Ctrl-C terminates them without a traceback.
            context = multiprocessing.get_context("spawn")
            pool = ProcessPoolExecutor(worker_count, context, signal.signal, (signal.SIGINT, signal.SIG_DFL))
            stack.callback(pool.shutdown, cancel_futures=True)
            outputs = pool.map(function, tasks)
        for output in outputs:
            results.append(output)
            report_progress(len(results), len(tasks))
    return results

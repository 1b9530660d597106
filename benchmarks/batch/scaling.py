"""BatchDedup on shapes other than the paper's, and on one executor against two."""

import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks.batch.runs import BATCHES, EngineSetup, WorkloadRunner
from benchmarks.batch.timed_job import Timing
from benchmarks.batch.workload import Workload
from benchmarks.figures import Figures, Table, format_mebibytes

_ENGINES = {"spark": EngineSetup("local[*]"), "local": EngineSetup()}


def _time_both_batches(
    directory: Path, workload: Workload, setups: dict[str, EngineSetup]
) -> dict[str, list[Timing]]:
    """Uploads stay pending, which makes no difference to the stages."""
    runs = WorkloadRunner(directory, workload)
    batches = [runs.dedup(batch, setups) for batch in BATCHES]
    shutil.rmtree(directory)
    return {name: [batch[name] for batch in batches] for name in setups}


def measure_scaling(directory: Path, base: Workload) -> tuple[Figures, list[Table]]:
    shapes = {
        "The paper's workload": base,
        "One fingerprint as half of all blocks": replace(base, skewed=True),
        "10,000 small snapshots": Workload(7500, base.count_blocks("first") // 7500),
        "10× the blocks": replace(base, files=10 * base.files),
    }
    timings = {
        name: _time_both_batches(directory / "shape", shape, _ENGINES) for name, shape in shapes.items()
    }

    def get_block_ns(name: str, engine: str) -> float:
        return 1e9 * sum(run.seconds for run in timings[name][engine]) / shapes[name].block_count

    first = next(iter(shapes))
    rows = [
        [
            name,
            *(
                f"{get_block_ns(name, e):.0f} ns, {get_block_ns(name, e) / get_block_ns(first, e):.2f}×"
                for e in _ENGINES
            ),
            format_mebibytes(max(run.task_bytes for run in runs["spark"])),
            format_mebibytes(max(run.driver_bytes for run in runs["spark"])),
            format_mebibytes(max(run.driver_bytes for run in runs["local"])),
        ]
        for name, runs in timings.items()
    ]
    header = [
        "",
        "Spark, a block",
        "Local, a block",
        "Largest Spark task",
        "Spark's Python driver",
        "Local process",
    ]

    setups = {
        "One executor, one core": EngineSetup("local-cluster[1,1,2048]", cores=1),
        "One executor, its JVMs free to use the second core": EngineSetup("local-cluster[1,1,2048]", cores=2),
        "Two executors, two cores": EngineSetup("local-cluster[2,1,2048]", cores=2),
    }
    executors = _time_both_batches(directory / "executors", base, setups)
    seconds = {name: sum(run.seconds for run in runs) for name, runs in executors.items()}
    executor_rows = [
        [name, f"{duration:.1f} s", f"{duration / min(seconds.values()):.2f}×"]
        for name, duration in seconds.items()
    ]
    return {"shapes": timings, "executors": executors}, [
        Table("BatchDedup on other shapes", header, rows),
        Table("Executor processes", ["", "Both batches", "Against the fastest"], executor_rows),
    ]

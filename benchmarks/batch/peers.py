"""Both engines beside plain Spark SQL, on one workload in one run."""

import os
from pathlib import Path

from benchmarks.batch.fleet import require
from benchmarks.batch.plain_sql import PlainSql
from benchmarks.batch.projection import project_cost
from benchmarks.batch.runs import BATCHES, EngineSetup, WorkloadRunner
from benchmarks.batch.timed_job import Timing
from benchmarks.batch.workload import Workload
from benchmarks.figures import Figures, Table


def _get_metadata_seconds(gc: Timing) -> float:
    return gc.seconds - gc.stage_seconds["rewrite"]


def compare_with_sql(directory: Path, workload: Workload) -> tuple[Figures, list[Table]]:
    cores = len(os.sched_getaffinity(0))
    setups = {"spark": EngineSetup(f"local[{cores}]"), "local": EngineSetup()}
    runs, timings = WorkloadRunner(directory / "repository", workload), {}
    for batch in BATCHES:
        timings[batch] = runs.dedup(batch, setups)
        runs.upload()
    gc = runs.gc(setups)

    plain = PlainSql(directory / "sql", workload, cores)
    try:
        sql = {batch: plain.dedup(batch) for batch in BATCHES}
        new_blocks = sum(timings[batch]["local"].counts["blocks_to_upload"] for batch in BATCHES)
        require(plain.count_index_rows() == new_blocks, "SQL and the engines disagree on the new blocks")
        sql["gc"] = plain.gc()
    finally:
        plain.spark.stop()

    def format_row(name: str, blocks: int, sql_seconds: float, seconds: list[float]) -> list[str]:
        cells = [f"{duration:.1f} s, {sql_seconds / duration:.1f}×" for duration in seconds]
        return [name, f"{sql_seconds:.1f} s", *cells, f"{blocks / seconds[0] / cores:,.0f}"]

    rows = [
        format_row(
            f"BatchDedup, {batch}",
            workload.count_blocks(batch),
            sql[batch],
            [timings[batch][e].seconds for e in setups],
        )
        for batch in BATCHES
    ]
    rows.append(
        format_row(
            "BatchGC, metadata",
            workload.block_count,
            sql["gc"],
            [_get_metadata_seconds(gc[e]) for e in setups],
        )
    )
    projection = project_cost(workload, [timings[batch]["spark"] for batch in BATCHES], cores)
    figures = {
        **{f"{e}_vs_sql": min(sql[batch] / timings[batch][e].seconds for batch in BATCHES) for e in setups},
        **{f"gc_{e}_vs_sql": sql["gc"] / _get_metadata_seconds(gc[e]) for e in setups},
        "cores": cores,
        "blocks": {batch: workload.count_blocks(batch) for batch in BATCHES},
        "sql_seconds": sql | {"startup": plain.startup_seconds},
        "runs": timings | {"gc": gc},
        "projection": projection,
    }
    header = ["", "Plain Spark SQL", "Spark engine", "Local engine", "Spark engine, blocks a second a core"]
    startup = timings["first"]["spark"].startup_seconds
    rows.append(
        ["JVM start-up, not counted", f"{plain.startup_seconds:.1f} s", f"{startup:.1f} s", "none", ""]
    )
    return figures, [Table("Jobs beside plain Spark SQL", header, rows), projection.build_table()]

"""The same steps in plain Spark SQL, over Parquet with a row for each block. It commits nothing."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession

from benchmarks.batch.fleet import require
from benchmarks.batch.workload import Workload, make_fingerprints

CONTAINER_BYTES = 16 << 20
BLOCK_BYTES = 64 << 10
_FINGERPRINT_INDEX = "fingerprint binary, container long, slot int, size int"


class PlainSql:
    def __init__(self, directory: Path, workload: Workload, cores: int) -> None:
        self.directory, self.workload = directory, workload
        launched = time.perf_counter()
        settings: dict[str, Any] = {
            "spark.driver.memory": "10g",
            "spark.sql.shuffle.partitions": str(8 * cores),
            "spark.shuffle.compress": "false",
            "spark.sql.parquet.compression.codec": "snappy",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.log.level": "ERROR",
            "spark.sql.warehouse.dir": str(directory / "warehouse"),
        }
        self.spark = SparkSession.builder.master(f"local[{cores}]").config(map=settings).getOrCreate()
        self.spark.range(1000).selectExpr("id % 7 AS k").groupBy("k").count().collect()
        self.startup_seconds = time.perf_counter() - launched
        self.spark.createDataFrame([], _FINGERPRINT_INDEX).write.parquet(str(directory / "index"))

    def dedup(self, batch: str) -> float:
        first_file = 0 if batch == "first" else self.workload.files
        self._submit(batch, first_file)
        seconds = _measure_seconds(lambda: self._dedup(batch))
        require(
            self._read(f"processed-{batch}").count() == self.workload.count_blocks(batch), "SQL lost rows"
        )
        return seconds

    def _submit(self, batch: str, first_file: int) -> None:
        (self.directory / f"submitted-{batch}").mkdir()
        for file, block_ids in enumerate(self.workload.iter_files(batch), first_file):
            count, data = len(block_ids), pa.py_buffer(make_fingerprints(block_ids).tobytes())
            columns = {
                "file": np.full(count, file),
                "position": np.arange(count),
                "fingerprint": pa.Array.from_buffers(pa.binary(32), count, [None, data]).cast(pa.binary()),
                "size": np.full(count, BLOCK_BYTES, np.int32),
            }
            pq.write_table(pa.table(columns), self.directory / f"submitted-{batch}/{file}.parquet")

    def _dedup(self, batch: str) -> None:
        self._read(f"submitted-{batch}").createOrReplaceTempView("submitted")
        self._read("index").createOrReplaceTempView("known")
        self._write(
            f"plan-{batch}",
            f"""
            WITH lacking AS (SELECT * FROM submitted LEFT ANTI JOIN known USING (fingerprint)),
            owned AS (
                SELECT *, row_number() OVER (PARTITION BY fingerprint ORDER BY file, position) AS rank
                FROM lacking),
            packed AS (
                SELECT *, sum(size) OVER (PARTITION BY file ORDER BY position ROWS UNBOUNDED PRECEDING)
                    - size AS before
                FROM owned WHERE rank = 1)
            SELECT fingerprint, file * 1000000 + before div {CONTAINER_BYTES} AS container,
                CAST(before % {CONTAINER_BYTES} div {BLOCK_BYTES} AS int) AS slot, size, file, position
            FROM packed""",
        )
        self._read(f"plan-{batch}").createOrReplaceTempView("plan")
        self._write("index", "SELECT fingerprint, container, slot, size FROM plan", mode="append")
        self._read("index").createOrReplaceTempView("known")
        self._write(
            f"processed-{batch}",
            """SELECT file, position, container, slot FROM submitted JOIN known USING (fingerprint)
            DISTRIBUTE BY file SORT BY file, position""",
        )

    def count_index_rows(self) -> int:
        return int(self._read("index").count())

    def gc(self) -> float:
        """The first batch is dropped. Metadata only: no block is moved."""
        seconds = _measure_seconds(self._gc)
        require(
            self._read("processed-after-gc").count() == self.workload.count_blocks("incremental"),
            "SQL lost rows",
        )
        return seconds

    def _gc(self) -> None:
        self._read("processed-incremental").createOrReplaceTempView("recipes")
        self._read("index").createOrReplaceTempView("known")
        self._write(
            "moves",
            f"""
            WITH marked AS (
                SELECT *, live IS NOT NULL AS is_live FROM known
                LEFT JOIN (SELECT DISTINCT container, slot, 1 AS live FROM recipes) USING (container, slot)),
            judged AS (
                SELECT *, avg(CAST(is_live AS int)) OVER (PARTITION BY container) < 0.98 AS moves
                FROM marked),
            packed AS (
                SELECT *, sum(size) OVER (PARTITION BY moves, container div 1000000 ORDER BY container, slot
                    ROWS UNBOUNDED PRECEDING) - size AS before
                FROM judged WHERE is_live)
            SELECT fingerprint, size, container, slot,
                IF(moves, -(container div 1000000 * 1000000 + before div {CONTAINER_BYTES}) - 1, container)
                    AS new_container,
                IF(moves, CAST(before % {CONTAINER_BYTES} div {BLOCK_BYTES} AS int), slot) AS new_slot
            FROM packed""",
        )
        self._read("moves").createOrReplaceTempView("moves")
        self._write("index-after-gc", "SELECT fingerprint, new_container, new_slot, size FROM moves")
        self._write(
            "processed-after-gc",
            """SELECT file, position, new_container, new_slot FROM recipes JOIN moves USING (container, slot)
            DISTRIBUTE BY file SORT BY file, position""",
        )

    def _read(self, name: str) -> DataFrame:
        return self.spark.read.parquet(str(self.directory / name))

    def _write(self, name: str, query: str, mode: str = "error") -> None:
        self.spark.sql(query).write.mode(mode).parquet(str(self.directory / name))


def _measure_seconds(function: Callable[[], None]) -> float:
    started = time.perf_counter()
    function()
    return time.perf_counter() - started

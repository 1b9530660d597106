"""Coldfold alone: its other commands, and how time and memory grow with a file or a repository."""

import tempfile
from pathlib import Path

from benchmarks.agent.bench import BenchmarkContext, CaseResult
from benchmarks.agent.programs import Coldfold, Program, ResourceUsage, create_repository
from benchmarks.agent.sources import get_total_size, warm_page_cache, write_sparse_image
from benchmarks.batch import fleet
from benchmarks.batch.workload import Workload
from benchmarks.figures import Table, format_mebibytes
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.repository import open_repository

_OVERVIEWS = ("snapshots", "status", "costs")
_LARGE_WORKLOAD = Workload(files=3_000, file_blocks=4_000)
_HUGE_WORKLOAD = Workload(files=375)
_TINY_BLOCKS = ("--min-block=256B", "--average-block=384B", "--max-block=2KiB")


def make_usage_table(title: str, columns: dict[str, dict[str, ResourceUsage]]) -> Table:
    rows = [
        [
            name,
            *(
                f"{column[name].seconds:.2f} s, {format_mebibytes(column[name].peak_bytes)}"
                for column in columns.values()
            ),
        ]
        for name in next(iter(columns.values()))
    ]
    return Table(title, ["", *columns], rows)


def time_commands(program: Program, source: Path) -> dict[str, ResourceUsage]:
    first, *_ = list_snapshots(open_repository(program.location))
    return {
        **{verb: program.run(verb) for verb in ("--help", *_OVERVIEWS, "check")},
        "ls": program.run("ls", "latest"),
        "diff": program.run("diff", first.id, "latest"),
        "estimate": program.run("estimate", source),
    }


def measure_many_blocks(context: BenchmarkContext) -> CaseResult:
    """Buffers are bounded in bytes, so it is the number of a file's blocks that could cost memory."""
    with tempfile.TemporaryDirectory(dir=context.directory) as image:
        write_sparse_image(Path(image))
        columns = dict([_backup_and_restore(context, Path(image))])
    columns.update([_backup_and_restore(context, context.get_source("huge"), *_TINY_BLOCKS)])
    return columns, [make_usage_table("One file of many blocks", columns)]


def _backup_and_restore(
    context: BenchmarkContext, source: Path, *options: str
) -> tuple[str, dict[str, ResourceUsage]]:
    with create_repository(Coldfold, context.directory, None, *options) as program:
        usages = {"backup": program.backup(source), "restore": program.restore(source)}
        blocks = list_snapshots(open_repository(program.location))[0].manifest.block_count
    return f"{get_total_size(source) / 1e9:.1f} GB in {blocks:,} blocks", usages


def measure_populated_repository(context: BenchmarkContext) -> CaseResult:
    """The huge workload is indexed and planned, but not uploaded: that would double the disk usage."""
    source, columns = context.get_source("small"), {}
    for workload in (None, _LARGE_WORKLOAD, _HUGE_WORKLOAD):
        with create_repository(Coldfold, context.directory) as program:
            repository = open_repository(program.location)
            if workload:
                fleet.submit(repository, workload, "first")
                program.run("dedup")
            if workload is _LARGE_WORKLOAD:
                fleet.upload(repository)
            title = (
                f"{workload.files:,} snapshots, {workload.count_blocks('first'):,} blocks"
                if workload
                else "Empty"
            )
            columns[title] = _time_fleet_commands(program, source, is_pending=workload is _HUGE_WORKLOAD)
    return columns, [make_usage_table("By the repository's size", columns)]


def _time_fleet_commands(program: Program, source: Path, *, is_pending: bool) -> dict[str, ResourceUsage]:
    """Time one backup's steps. `status` exits with 1 if other systems' first snapshots are pending."""
    warm_page_cache(source)
    return {
        "submit": program.run("submit", source),
        **{verb: program.run(verb) for verb in ("dedup", "upload", "finalize")},
        **{
            verb: program.run(verb, expected_exit_code=int(is_pending and verb == "status"))
            for verb in _OVERVIEWS
        },
        "restore": program.restore(source),
    }

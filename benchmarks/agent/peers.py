"""Time, memory and stored bytes beside the other programs."""

import os
import shutil
from pathlib import Path

from benchmarks.agent.bench import BenchmarkContext, CaseResult, run_s3_server
from benchmarks.agent.commands import make_usage_table, time_commands
from benchmarks.agent.delay import run_delay_proxy
from benchmarks.agent.programs import Borg, Coldfold, Program, ResourceUsage, create_repository
from benchmarks.agent.sources import get_total_size, list_files, warm_page_cache
from benchmarks.figures import Table, format_mebibytes
from tests.servers.object_stores import S3Server

Steps = dict[str, ResourceUsage]
_DELAY_SECONDS = 0.05


def _time_steps(program: Program, source: Path) -> Steps:
    warm_page_cache(source)
    return {
        "first backup": program.backup(source),
        "read again": program.backup(source, program.reread_option),
        "nothing changed": program.backup(source),
        "restore": program.restore(source),
    }


def _select_medians(rounds: list[Steps]) -> Steps:
    return {
        step: sorted((steps[step] for steps in rounds), key=lambda usage: usage.seconds)[len(rounds) // 2]
        for step in rounds[0]
    }


def _format_cell(steps: dict[str, Steps], name: str, step: str) -> str:
    usage = steps[name][step]
    ratio = f", {usage.seconds / steps[Coldfold.name][step].seconds:.1f}×" if Coldfold.name in steps else ""
    return f"{usage.seconds:.2f} s{ratio * (name != Coldfold.name)}"


def compare_programs_on_s3(name: str, context: BenchmarkContext) -> CaseResult:
    with run_s3_server(context.directory) as server:
        return compare_programs(name, context, server)


def compare_programs(
    name: str, context: BenchmarkContext, server: S3Server | None = None, *, commands: bool = False
) -> CaseResult:
    source, on_s3 = context.get_source(name), server is not None
    program_types = [
        program_type for program_type in context.programs if not (on_s3 and program_type is Borg)
    ]
    rounds: dict[str, list[Steps]] = {program_type.name: [] for program_type in program_types}
    stored: dict[str, int] = {}
    others: Steps = {}
    for program_type in program_types * (1 if name == "million" else context.rounds):
        with create_repository(program_type, context.directory, server) as program:
            rounds[program_type.name].append(_time_steps(program, source))
            if not on_s3:
                stored[program_type.name] = program.get_stored_bytes()
            if commands and program_type is Coldfold and not others:
                others = time_commands(program, source)
    steps = {program: _select_medians(measurements) for program, measurements in rounds.items()}
    rows = [
        [step, *(_format_cell(steps, program_name, step) for program_name in steps)]
        for step in steps[program_types[0].name]
    ]
    rows.append(["flush after restore", *(f"{s['restore'].unflushed_seconds:.2f} s" for s in steps.values())])
    rows.append(
        ["peak memory", *(format_mebibytes(max(u.peak_bytes for u in s.values())) for s in steps.values())]
    )
    if stored:
        rows.append(["stored", *map(format_mebibytes, stored.values())])
    tables = [Table(f"{name}, {'SeaweedFS' if on_s3 else 'directory'}", ["", *steps], rows)]
    if others:
        tables.append(make_usage_table(f"Other commands, {name}", {"": others}))
    return {"rounds": rounds, "stored_bytes": stored, "commands": others}, tables


def measure_generations(name: str, context: BenchmarkContext) -> CaseResult:
    """Each program sees the same bytes under one path, as it would a nightly dump."""
    source, current = context.get_source(name), context.directory / name
    stored: dict[str, int] = {}
    seconds: dict[str, float] = {}
    for program_type in context.programs:
        with create_repository(program_type, context.directory) as program:
            seconds[program_type.name] = 0
            for generation in list_files(source):
                current.mkdir(exist_ok=True)
                os.link(generation, current / "base.tar")
                warm_page_cache(current)
                seconds[program_type.name] += program.backup(current, program.reread_option).seconds
                program.restore(current)
                shutil.rmtree(current)
            stored[program_type.name] = program.get_stored_bytes()
    rows = [
        ["stored", *map(format_mebibytes, stored.values())],
        ["all backups", *(f"{total:.1f} s" for total in seconds.values())],
    ]
    title = f"{name}, {format_mebibytes(get_total_size(source))}"
    return {"stored_bytes": stored, "seconds": seconds}, [Table(title, ["", *stored], rows)]


def measure_latency(context: BenchmarkContext) -> CaseResult:
    """Both runs go through the proxy, so that they differ in the delay alone."""
    source = context.get_source("both")
    rounds: dict[float, list[Steps]] = {0.0: [], _DELAY_SECONDS: []}
    with run_s3_server(context.directory) as upstream:
        for delay in [*rounds] * context.rounds:
            with (
                run_delay_proxy(upstream, delay) as server,
                create_repository(Coldfold, context.directory, server) as program,
            ):
                rounds[delay].append(_time_steps(program, source))
    near, far = map(_select_medians, rounds.values())
    rows = [
        [step, f"{a.seconds:.2f} s", f"{b.seconds:.2f} s", f"{b.seconds / a.seconds:.2f}×"]
        for step, a, b in zip(near, near.values(), far.values(), strict=True)
    ]
    title = f"Coldfold, {format_mebibytes(get_total_size(source))} on SeaweedFS"
    return {"near": near, "far": far}, [Table(title, ["", "No delay", "50 ms a request", "Ratio"], rows)]

"""The commands that predict costs offline: `simulate` and `estimate`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from coldfold.cli.options import Json, Prices
from coldfold.cli.output import (
    format_size,
    format_table,
    print_result,
    warn,
)
from coldfold.workflows.exit_codes import EXIT_OMISSIONS
from coldfold_common.errors import UsageError
lazy from coldfold.cli.progress import show_progress
lazy from coldfold.workflows.estimate import estimate_storage
lazy from coldfold_simulator.comparison import Comparison
lazy from coldfold_simulator.report.page import render_html_report
lazy from coldfold_simulator.report.tables import build_summary_tables, format_cost_usd, format_csv
lazy from coldfold_simulator.runner import SimulationRequest, SimulationResult, run_simulation
lazy from coldfold_simulator.scenario import format_scenario, parse_whole_days
lazy from coldfold_storage.runtime import Runtime


def handle_simulate(
    scenario: Annotated[
        str | None, Argument(help="A TOML file, or an example: office, databases, petabyte, paper.")
    ] = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Size of each source. Default: 1TiB.")
    ] = None,
    change: Annotated[
        float | None, Option(metavar="PERCENT", help="Data overwritten each day. Default: 1.")
    ] = None,
    delete: Annotated[
        float | None, Option(metavar="PERCENT", help="Data deleted and added each day.")
    ] = None,
    growth: Annotated[
        float | None, Option(metavar="PERCENT", help="Daily growth, relative to the initial size.")
    ] = None,
    compression: Annotated[
        float | None, Option(metavar="RATIO", help="Compression ratio. Default: 2.")
    ] = None,
    keep: Annotated[
        str | None,
        Option(
            metavar="RULE",
            help="Retention: 30d, forever, daily=7,weekly=4, keepAll (default), dailyExcluded, dailyOnly.",
        ),
    ] = None,
    restores_per_year: Annotated[
        float | None, Option(metavar="X", help="Expected restores a year of each snapshot.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="PATH", help="A directory of FSL traces, a CSV or a Parquet file.")
    ] = None,
    years: Annotated[float | None, Option(metavar="N", help="Years to simulate. Default: 5.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Random seed. Default: 1.")] = None,
    provider: Annotated[str | None, Option(metavar="aws|gcp|azure", help="Price list. Default: aws.")] = None,
    prices: Prices = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="Storage classes to enable.")] = None,
    container_size: Annotated[str | None, Option(metavar="SIZE", help="Default: 16MiB.")] = None,
    gc_period: Annotated[
        str | None, Option(metavar="TIME", help="Time between GC runs. Default: 7d.")
    ] = None,
    gc_strategy: Annotated[
        str | None, Option(metavar="expiry|payback|empty", help="Default: expiry.")
    ] = None,
    optimize: Annotated[bool, Option("--optimize", help="Also search for the cheapest settings.")] = False,
    paper: Annotated[bool, Option("--paper", help="Rerun the paper's experiments; takes minutes.")] = False,
    grid: Annotated[
        bool, Option("--grid", help="Evaluate the default policy on 90 workloads; takes minutes.")
    ] = False,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report with charts.")] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the itemized monthly costs.")] = None,
    as_json: Json = False,
) -> None:
    """Predict what years of backups will cost, offline. Flags override the scenario.

    \b
    Examples:
      coldfold simulate --size 20TiB --change 0.5 --keep daily=14,monthly=12
      coldfold simulate office --optimize --html report.html
    """
    for path in filter(None, (html, csv)):
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"cannot write {path}: it must be a file in an existing directory")
    settings: dict[str, object] = {
        "years": years,
        "seed": seed,
        "trace": trace and str(trace),
        "provider": provider,
        "prices": prices and str(prices),
        "classes": classes.split(",") if classes else None,
        "container_size": container_size,
        "gc_period": gc_period,
        "gc_strategy": gc_strategy,
    }
    source_settings: dict[str, object] = {
        "size": size,
        "daily_change_percent": change,
        "daily_delete_percent": delete,
        "daily_growth_percent": growth,
        "compression": compression,
        "keep": keep,
        "restores_per_year": restores_per_year,
    }
    request = SimulationRequest(scenario, settings, source_settings, optimize, paper, grid)
    result = run_simulation(
        request, Runtime().count_cores(), lambda completed, total: warn(f"{completed} of {total} workloads")
    )
    for file, render in ((html, render_html_report), (csv, format_csv)):
        if file:
            file.write_text(render(result), "utf-8", "replace", newline="")
    print_result(result, _format_simulation(result), as_json=as_json)


def _format_simulation(result: SimulationResult) -> Iterator[str]:
    if isinstance(result, Comparison):
        names = ", ".join(result.classes)
        yield f"{result.name}: {result.day_count:,} days in {names}, at the prices of {result.prices_dated}"
    for table in build_summary_tables(result):
        yield ""
        yield from format_table(table.header, table.rows, right_aligned=table.header[1:])
    if isinstance(result, Comparison) and (recommended := result.recommendation):
        saving = format_cost_usd(recommended.saving_usd)
        yield ""
        yield f"Of {len(recommended.tried)} settings, the best saves a further {saving}:"
        yield f"  coldfold init {recommended.init_flags}"
        for line in ("", "# Helm values", *recommended.helm_values.splitlines()):
            yield f"  {line}".rstrip()


def handle_estimate(
    paths: Annotated[list[Path], Argument(metavar="PATH", help="One for each system or generation.")],
    generations: Annotated[
        bool, Option("--generations", help="The paths are copies of one source, oldest first.")
    ] = False,
    every: Annotated[str | None, Option(metavar="TIME", help="Generation interval. Default: 1d.")] = None,
    exclude: Annotated[list[str] | None, Option(metavar="GLOB", help="Skip matching paths.")] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="FILE", help="Write the scenario here; it must be new.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure duplicates, compression and change in your data, and make a scenario. Uploads nothing.

    \b
    Examples:
      coldfold estimate /mnt/web1 /mnt/web2 -o fleet.toml
      coldfold estimate --generations --every 7d dumps/week-* -o db.toml && coldfold simulate db.toml
    """
    interval_days = parse_whole_days(every or "1d") if generations or every else None
    if output and (output.exists() or not output.parent.is_dir()):
        raise UsageError(f"cannot write {output}: it must be a new file in an existing directory")
    with show_progress() as progress:
        result = estimate_storage(Runtime(), paths, interval_days, exclude or (), progress)
    text = format_scenario(result.scenario)
    if output:
        output.write_text(text, "utf-8")
    for line in result.omitted:
        warn(f"not measured: {line}")
    header = ("path", "files", "size", "distinct", "new", "compression")
    rows = (
        (row.path, f"{row.file_count:,}", *map(format_size, sizes), f"{row.compression:.2f}×")
        for row in result.paths
        for sizes in [(row.size_bytes, row.distinct_bytes, row.new_bytes)]
    )
    ratios = f"dedup {result.dedup_ratio:.2f}×, compression {result.compression:.2f}×"
    lines = list(format_table(header, rows, right_aligned=header[1:]))
    lines += [f"Stored: {format_size(result.stored_bytes)} ({ratios})"]
    if not interval_days:
        lines += ["Change was not measured: the scenario assumes 1% a day. Use --generations to measure it."]
    if output:
        lines += [f"Wrote {output}. Set `keep` in it, then run `coldfold simulate` on it."]
    else:
        lines += ["", *text.splitlines()]
    print_result(result, lines, as_json=as_json)
    if result.omitted:
        raise Exit(EXIT_OMISSIONS)

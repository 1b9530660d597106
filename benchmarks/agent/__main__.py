"""Times the agent's commands against restic and borg. Every restore is compared with its source."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.agent.bench import BenchmarkContext, CaseResult
from benchmarks.agent.commands import measure_many_blocks, measure_populated_repository
from benchmarks.agent.peers import (
    compare_programs,
    compare_programs_on_s3,
    measure_generations,
    measure_latency,
)
from benchmarks.agent.programs import Borg, Coldfold, Restic
from benchmarks.figures import create_parser, run_and_print

PROGRAMS = {"coldfold": Coldfold, "restic": Restic, "borg": Borg}
CASES: dict[str, Callable[[BenchmarkContext], CaseResult]] = {
    # First, while the other sources leave room on the disk.
    "crowded": measure_populated_repository,
    **{name: partial(compare_programs, name) for name in ("large", "huge")},
    **{name: partial(compare_programs, name, commands=True) for name in ("small", "million")},
    **{f"{name}-s3": partial(compare_programs_on_s3, name) for name in ("large", "huge", "small")},
    **{name: partial(measure_generations, name) for name in ("database-800", "database-6500")},
    "latency": measure_latency,
    "million-s3": partial(compare_programs_on_s3, "million"),
    "many-blocks": measure_many_blocks,
}

parser = create_parser(__doc__)
parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
parser.add_argument("--programs", nargs="+", choices=PROGRAMS, default=list(PROGRAMS))
parser.add_argument(
    "--rounds",
    type=int,
    choices=(1, 3, 5),
    default=3,
    help="show the median of so many; a million files get one",
)
arguments = parser.parse_args()


def filter_available(names: list[str], start: str, required_program: str) -> list[str]:
    """For what `make tools` does not install."""
    kept = [name for name in names if shutil.which(required_program) or not name.startswith(start)]
    if kept != names:
        print(f"{start} is left out: {required_program} is not on PATH", file=sys.stderr)
    return kept


def measure(directory: Path) -> CaseResult:
    programs = [PROGRAMS[name] for name in filter_available(arguments.programs, "borg", "borg")]
    context, results = BenchmarkContext(directory, programs, arguments.rounds), {}
    for name in filter_available(arguments.cases, "database", "pg_config"):
        results[name] = CASES[name](context)
        # A full run takes most of an hour, so each table shows as soon as it is known.
        print(*(table.format_markdown() for table in results[name][1]), sep="\n", file=sys.stderr)
    figures = {name: figures for name, (figures, _) in results.items()}
    return figures, [table for _, tables in results.values() for table in tables]


run_and_print(arguments, measure)

"""How every benchmark is run and printed: Markdown tables for the docs, or JSON."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

Figures = dict[str, Any]
SCRATCH = Path(".bench")
"""Not the system's temporary directory, which may be in memory, where fsync is free."""


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def format_markdown(self) -> str:
        lines = [self.header, ["---"] * len(self.header), *self.rows]
        return "\n".join([f"### {self.title}", "", *(f"| {' | '.join(line)} |" for line in lines), ""])


def format_mebibytes(size_bytes: float) -> str:
    return f"{size_bytes / 2**20:,.0f} MiB"


def create_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print every figure as JSON")
    parser.add_argument("--scratch", type=Path, default=SCRATCH, help="a directory on the disk to measure")
    return parser


def run_and_print(
    arguments: argparse.Namespace, measure: Callable[[Path], tuple[Figures, list[Table]]]
) -> None:
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as directory:
        figures, tables = measure(Path(directory).absolute())
    print(
        msgspec.json.encode(figures).decode()
        if arguments.json
        else "\n".join(map(Table.format_markdown, tables))
    )

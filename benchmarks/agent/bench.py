"""What the cases share: source data, a directory for repositories, and an S3 server."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.agent import sources
from benchmarks.agent.database import write_base_backups
from benchmarks.agent.programs import Program
from benchmarks.figures import Figures, Table
from tests.servers.object_stores import S3Server, run_seaweedfs

CaseResult = tuple[Figures, list[Table]]

_SOURCES: dict[str, Callable[[Path], None]] = {
    "large": sources.write_large_files,
    "huge": sources.write_huge_file,
    "both": sources.write_large_and_huge_files,
    "small": sources.write_small_files,
    "million": sources.write_million_files,
    "database-800": partial(write_base_backups, 800),
    "database-6500": partial(write_base_backups, 6500),
}


@dataclass
class BenchmarkContext:
    directory: Path
    programs: list[type[Program]]
    rounds: int

    def get_source(self, name: str) -> Path:
        return sources.get_or_create(self.directory.parent / "sources" / name, _SOURCES[name])


@contextmanager
def run_s3_server(directory: Path) -> Iterator[S3Server]:
    with tempfile.TemporaryDirectory(dir=directory) as home, run_seaweedfs(Path(home)) as server:
        yield server

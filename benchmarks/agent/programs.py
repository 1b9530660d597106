"""The three programs behind one interface, each with its own HOME.

Settings are the defaults, except that Coldfold verifies no checksums unless COLDFOLD_VERIFY_BUDGET is set.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from benchmarks.agent import launcher
from benchmarks.agent.sources import get_total_size
from tests.servers.object_stores import OFFLINE_ENVIRONMENT, S3Server
from tests.servers.tools import get_tool_path

_PASSPHRASE = "only a benchmark"
_CHECKOUT = Path(__file__).parents[2]
_SOURCE_ROOTS = [_CHECKOUT, *sorted(path.parents[1] for path in _CHECKOUT.glob("*/coldfold_*/__init__.py"))]


class ResourceUsage(Struct):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    unflushed_seconds: float
    """What the kernel needed afterwards to get the command's writes onto the disk."""


class Program(ABC):
    name: ClassVar[str]
    reread_option: ClassVar[str] = "--force"

    def __init__(self, home: Path, server: S3Server | None) -> None:
        self.home = home
        self.location: str = server.create_bucket() if server else str(home / "repository")
        self._environment = (server.environment if server else OFFLINE_ENVIRONMENT) | {"HOME": str(home)}

    @abstractmethod
    def _build_command(self) -> tuple[Path, dict[str, str]]: ...

    @abstractmethod
    def _restore(self, target: Path) -> ResourceUsage: ...

    def init(self, *options: str) -> None:
        self.run("init", *options)

    def backup(self, source: Path, *options: str) -> ResourceUsage:
        return self.run("backup", *options, source)

    def restore(self, source: Path) -> ResourceUsage:
        """Restores the newest snapshot, and compares it with `source`."""
        with tempfile.TemporaryDirectory(dir=self.home) as target:
            usage = self._restore(Path(target))
            subprocess.run(["diff", "--recursive", "--brief", source, f"{target}{source}"], check=True)
        return usage

    def get_stored_bytes(self) -> int:
        return get_total_size(Path(self.location))

    def run(
        self, *arguments: str | Path, cwd: Path | None = None, expected_exit_code: int = 0
    ) -> ResourceUsage:
        program, variables = self._build_command()
        os.sync()
        process = subprocess.run(
            [sys.executable, "-IS", launcher.__file__, program, *arguments],
            env=self._environment | variables,
            cwd=cwd,
            stdout=subprocess.PIPE,
        )
        if process.returncode != expected_exit_code:
            raise RuntimeError(
                f"{arguments[0]} exited with {process.returncode}, expected {expected_exit_code}"
            )
        end_time = time.perf_counter()
        os.sync()
        seconds, cpu_seconds, peak_bytes = process.stdout.split()
        usage = ResourceUsage(
            float(seconds), float(cpu_seconds), int(peak_bytes), time.perf_counter() - end_time
        )
        print(f"{self.name} {arguments[0]}: {usage.seconds:.2f} s", file=sys.stderr)
        return usage


class Coldfold(Program):
    name = "Coldfold"

    def _build_command(self) -> tuple[Path, dict[str, str]]:
        return Path(sys.executable).with_name("coldfold"), {
            "COLDFOLD_REPOSITORY": self.location,
            "COLDFOLD_PASSWORD": _PASSPHRASE,
            # Root's default state directory is outside HOME.
            "COLDFOLD_STATE_DIR": str(self.home / "state"),
            # The daily checksum verification would be timed as part of whichever backup it precedes.
            "COLDFOLD_VERIFY_BUDGET": os.environ.get("COLDFOLD_VERIFY_BUDGET", "0"),
            "PYTHONPATH": os.pathsep.join(map(str, _SOURCE_ROOTS)),
        }

    def _restore(self, target: Path) -> ResourceUsage:
        return self.run("restore", "latest", "--target", target)


class Restic(Program):
    name = "restic"

    def _build_command(self) -> tuple[Path, dict[str, str]]:
        location = self.location.replace("s3://", f"s3:{self._environment['AWS_ENDPOINT_URL']}/")
        return get_tool_path("restic"), {"RESTIC_REPOSITORY": location, "RESTIC_PASSWORD": _PASSPHRASE}

    def _restore(self, target: Path) -> ResourceUsage:
        return self.run("restore", "latest", "--target", target)


class Borg(Program):
    """Version 1, which has no S3."""

    name = "borg"
    reread_option = "--files-cache=rechunk,ctime"
    path = shutil.which("borg")
    _archives = 0

    def _build_command(self) -> tuple[Path, dict[str, str]]:
        return Path(self.path or "borg"), {"BORG_REPO": self.location, "BORG_PASSPHRASE": _PASSPHRASE}

    def init(self, *options: str) -> None:
        self.run("init", "--encryption=repokey", "--error", *options)

    def backup(self, source: Path, *options: str) -> ResourceUsage:
        self._archives += 1
        return self.run("create", *options, f"::{self._archives}", source)

    def _restore(self, target: Path) -> ResourceUsage:
        return self.run("extract", f"::{self._archives}", cwd=target)


@contextmanager
def create_repository(
    program_type: type[Program], directory: Path, server: S3Server | None = None, *options: str
) -> Iterator[Program]:
    with tempfile.TemporaryDirectory(dir=directory) as home:
        program = program_type(Path(home), server)
        program.init(*options)
        yield program

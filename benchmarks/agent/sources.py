"""What is backed up: real files of this host, copied once into a directory that later runs find again."""

import os
import random
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import cycle, islice
from pathlib import Path

from tests.servers.tools import get_package_prefix

LARGE_BYTES = 16 << 20
IMAGE_BYTES = 100 * 10**9
_SMALL_BYTES = 256 << 10
_PROGRAMS = ("kubernetes-server", "kubernetes-helm", "openjdk", "opentofu", "seaweedfs")


def get_or_create(directory: Path, fill: Callable[[Path], None]) -> Path:
    if not directory.exists():
        unfinished = directory.with_suffix(".new")
        shutil.rmtree(unfinished, ignore_errors=True)
        unfinished.mkdir(parents=True)
        fill(unfinished)
        unfinished.rename(directory)
    return directory


def warm_page_cache(source: Path) -> None:
    """So that each program finds the source in the page cache, whatever ran before it."""
    subprocess.run(
        ["find", source, "-type", "f", "-exec", "cat", "{}", "+"], stdout=subprocess.DEVNULL, check=True
    )


def list_files(*directories: Path) -> Iterator[Path]:
    for directory in directories:
        yield from sorted(path for path in directory.rglob("*") if path.is_file() and not path.is_symlink())


def get_total_size(directory: Path) -> int:
    return sum(path.stat().st_size for path in list_files(directory))


def write_large_files(target: Path) -> None:
    for path in list_files(*map(get_package_prefix, _PROGRAMS)):
        if path.stat().st_size >= LARGE_BYTES:
            shutil.copy(path, target)


def write_huge_file(target: Path) -> None:
    shutil.copy(_find_largest_program(), target)


def write_large_and_huge_files(target: Path) -> None:
    write_large_files(target)
    write_huge_file(target)


def write_sparse_image(target: Path) -> None:
    """100 GB that take 6 GB of disk: a page of a real program in every 64 KiB, numbered to be unique."""
    with _find_largest_program().open("rb") as program, (target / "image").open("wb", buffering=0) as image:
        image.truncate(IMAGE_BYTES)
        for offset in range(0, IMAGE_BYTES, 64 << 10):
            if not (page := program.read(4088)):
                program.seek(0)
            os.pwrite(image.fileno(), offset.to_bytes(8) + page, offset)


def write_small_files(target: Path) -> None:
    small = (path for path in _list_installed_files() if path.stat().st_size <= _SMALL_BYTES)
    for path in islice(small, 25_000):
        copy = target / path.relative_to("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)


def write_million_files(target: Path) -> None:
    """No host has so many at hand, so they are fragments of real files, a hundred to a directory."""
    for index, fragment in enumerate(islice(_generate_fragments(), 1_000_000)):
        directory = target / f"{index // 10_000}/{index // 100 % 100}"
        if index % 100 == 0:
            directory.mkdir(parents=True)
        (directory / f"file-{index}").write_bytes(fragment)


def _find_largest_program() -> Path:
    return max(list_files(get_package_prefix("terraform-provider-aws")), key=lambda path: path.stat().st_size)


def _list_installed_files() -> Iterator[Path]:
    return list_files(Path(sys.prefix), get_package_prefix("azurite"), get_package_prefix("nodejs"))


def _generate_fragments() -> Iterator[bytes]:
    lengths = random.Random(0)
    for path in cycle(_list_installed_files()):
        with path.open("rb") as file:
            while fragment := file.read(lengths.randrange(100, 1900)):
                yield fragment

"""Reads a trace as lines of bounded length."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from coldfold_common.errors import UsageError

MAX_LINE_BYTES = 1 << 20
_CHUNK_BYTES = 1 << 16


class _LineLimitReader(io.RawIOBase):
    """Rejects overlong lines, which the text reader would otherwise buffer without limit."""

    def __init__(self, path: Path, read: Callable[[int], bytes]) -> None:
        self._path, self._read, self._line_bytes = path, read, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._read(min(len(buffer), _CHUNK_BYTES))
        self._line_bytes = 0 if b"\n" in chunk or b"\r" in chunk else self._line_bytes + len(chunk)
        if self._line_bytes > MAX_LINE_BYTES:
            raise UsageError(f"{self._path} has a line that is longer than the limit of 1 MiB")
        buffer[: len(chunk)] = chunk
        return len(chunk)


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open a plain or gzipped trace. Undecodable bytes, as in file names, are escaped."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            if b"\0" in file.read(1024):
                raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8")
            file.seek(0)
            lines = io.BufferedReader(_LineLimitReader(path, file.read), _CHUNK_BYTES)
            yield io.TextIOWrapper(lines, encoding="utf-8-sig", errors="backslashreplace")
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from error

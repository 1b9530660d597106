"""Printing and formatting. Results go to standard output, everything else to standard error."""

import json
import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

lazy import msgspec

lazy from coldfold_storage.timeouts import Timeouts


def escape_text(text: str) -> str:
    """Escape control codes and undecodable bytes, so that a file name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape_character(char) for char in text)


def _escape_character(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()


def print_line(line: str = "") -> None:
    """Print `line` to standard output, escaped."""
    print(escape_text(line))


def warn(line: str, level: int = logging.INFO) -> None:
    """Print `line` to standard error, or log it at `level` if COLDFOLD_LOG has enabled the log."""
    log = logging.getLogger("coldfold")
    if log.level:
        log.log(level, "%s", line)
    else:
        print(escape_text(line), file=sys.stderr)


def merge_fields(*values: object) -> dict[str, object]:
    """Return one JSON object with the keys of each struct or dict in `values`."""
    return {key: field for value in values for key, field in msgspec.to_builtins(value).items()}


def print_json(value: object) -> None:
    """Print `value` as one line of JSON."""
    print(json.dumps(msgspec.to_builtins(value)))


def print_result(value: object, text: str | Iterable[str], *, as_json: bool) -> None:
    """Print `value` as JSON if `as_json`, otherwise the line or lines `text`, which may be a generator."""
    if as_json:
        print_json(value)
    else:
        for line in [text] if isinstance(text, str) else text:
            print_line(line)


def format_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], right_aligned: Sequence[str] = ()
) -> Iterator[str]:
    """Yield lines of aligned columns, never truncated. `right_aligned` names the numeric columns."""
    lines = [list(header), *([escape_text(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(width) if name in right_aligned else cell.ljust(width)
            for name, cell, width in zip(header, line, widths, strict=True)
        )
        yield "  ".join(cells).rstrip()


def format_size(size_bytes: float) -> str:
    """Format a size in binary units, such as "1.5 MiB"."""
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(size_bytes) < 1024:
            return f"{size_bytes:.{0 if unit == 'B' else 1}f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} PiB"


def format_cost(cost_usd: float) -> str:
    """Format US dollars, with six decimals below ten cents."""
    return f"${cost_usd:,.2f}" if abs(cost_usd) >= 0.1 or cost_usd == 0 else f"${cost_usd:.6f}"


def format_timestamp(seconds: float) -> str:
    """Format seconds since the epoch as UTC in ISO 8601."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def format_datetime(timestamp: datetime | None, default: str = "-") -> str:
    """Format `timestamp` like `format_timestamp`, or return `default` for None."""
    return format_timestamp(timestamp.timestamp()) if timestamp else default


def format_count(count: int, noun: str) -> str:
    """Return "1 file" or "1,024 files"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_deadline(deadline: datetime, timeouts: Timeouts) -> str:
    """Describe when the jobs reassign awaited blocks. An owner that stalls loses them before `deadline`."""
    minutes = min(timeouts.stall_seconds, timeouts.deadline_seconds) / 60
    return (
        f"the jobs reassign the blocks at {format_datetime(deadline)}, "
        f"or as early as {minutes:.4g} minutes after their upload stalls"
    )

"""Reads CSV and Parquet traces, which have one row for each block of each snapshot."""

import csv
from collections.abc import Iterator, Sequence
from datetime import date
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from coldfold_common.errors import UsageError
from coldfold_common.units import parse_date
from coldfold_simulator.scenario import normalize_source_name
from coldfold_simulator.traces.sampling import TracedSnapshot, TraceSampler, hash_fingerprints
from coldfold_simulator.traces.text import open_text
from coldfold_storage.arrays import Integers, Numbers

COLUMNS = ("source", "date", "fingerprint", "size")
MAX_ROWS_IN_MEMORY = 8_000_000
# Not 32.768, which may be 32,768 bytes as a German spreadsheet writes it.
_SIZE = r"^([1-9][0-9]{0,11}(\.00?)?|[1-9](\.[0-9]+)?[eE]\+?(0?[0-9]|1[01]))$"
_BATCH_ROWS = 1 << 16
_MAX_HEADER_LINE = 20


class _TraceBatch(NamedTuple):
    columns: list[pa.Array]
    """Text, in the order of `COLUMNS`."""
    location: str
    """The start of an error message, which a row's entry in `row_numbers` completes."""
    row_numbers: Sequence[int]

    def validate_column(self, name: str, column: pa.Array, pattern: str, expected: str) -> None:
        if (row := pc.index(pc.match_substring_regex(column, pattern), False).as_py()) >= 0:
            cause = f"{name} is {column[row].as_py()[:80]!r}; it must be {expected}"
            raise UsageError(f"{self.location} {self.row_numbers[row]}: {cause}")


def read_table(path: Path, sampler: TraceSampler) -> Iterator[TracedSnapshot]:
    """Yield the sampled snapshots in date order, regardless of the order of the rows."""
    snapshots: dict[tuple[date, str], int] = {}
    sampled: list[tuple[Numbers, ...]] = []
    read_batches = _read_parquet_batches if path.suffix.lower() == ".parquet" else _read_csv_batches
    for batch in read_batches(path):
        source, day, fingerprint, size = (
            pc.utf8_trim_whitespace(column.fill_null("")) for column in batch.columns
        )
        batch.validate_column("source", source, r"^.{1,200}$", "a name")
        batch.validate_column("fingerprint", fingerprint, r"^[!-~]{1,256}$", "a hash")
        batch.validate_column("size", size, _SIZE, "plain digits: a number of bytes")
        hashes = hash_fingerprints(fingerprint)
        mask = sampler.select_hashes(hashes)
        snapshot = _assign_snapshot_indexes(batch, source, day, snapshots)
        sampled.append((hashes[mask], size.cast(pa.float64()).to_numpy()[mask], snapshot[mask]))
        if sum(len(columns[0]) for columns in sampled) > MAX_ROWS_IN_MEMORY:
            sampler.halve_rate()
            sampled = [
                tuple(column[sampler.select_hashes(columns[0])] for column in columns) for columns in sampled
            ]
    if not snapshots:
        raise UsageError(f"{path} has no rows")
    hashes, sizes, snapshot = map(np.concatenate, zip(*sampled, strict=True))
    order = np.argsort(snapshot, kind="stable")
    bounds = np.searchsorted(snapshot[order], np.arange(len(snapshots) + 1))
    for (snapshot_date, name), index in sorted(snapshots.items()):
        rows = order[bounds[index] : bounds[index + 1]]
        yield TracedSnapshot(name, snapshot_date, hashes[rows], sizes[rows])


def _assign_snapshot_indexes(
    batch: _TraceBatch, source: pa.Array, day: pa.Array, snapshots: dict[tuple[date, str], int]
) -> Integers:
    codes = pc.binary_join_element_wise(source, day, "\n").dictionary_encode().indices.to_numpy()
    indexes = []
    for row in np.unique(codes, return_index=True)[1].tolist():
        try:
            snapshot_date = parse_date(day[row].as_py()[:80]).date()
        except UsageError as error:
            raise UsageError(f"{batch.location} {batch.row_numbers[row]}: {error}") from error
        key = snapshot_date, normalize_source_name(source[row].as_py())
        indexes.append(snapshots.setdefault(key, len(snapshots)))
    by_row: Integers = np.array(indexes, np.int32).take(codes)
    return by_row


def _find_columns(path: Path, names: Sequence[str]) -> list[int]:
    folded = [name.strip().casefold() for name in names]
    for name in COLUMNS:
        if folded.count(name) != 1:
            raise UsageError(f"{path} must have exactly one column {name!r}; it needs {', '.join(COLUMNS)}")
    return [folded.index(name) for name in COLUMNS]


def _read_parquet_batches(path: Path) -> Iterator[_TraceBatch]:
    try:
        file = pq.ParquetFile(path)
        names = [file.schema_arrow.names[index] for index in _find_columns(path, file.schema_arrow.names)]
        first_row = 1
        for rows in file.iter_batches(_BATCH_ROWS, columns=names):
            columns = [_cast_to_text(rows[name]) for name in names]
            yield _TraceBatch(columns, f"{path}, row", range(first_row, first_row + len(rows)))
            first_row += len(rows)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path} as Parquet: {error}") from error


def _cast_to_text(column: pa.Array) -> pa.Array:
    if "binary" in str(column.type):
        return pa.array([value and value.hex() for value in column.to_pylist()], pa.string())
    return column.cast(pa.string())


def _read_csv_batches(path: Path) -> Iterator[_TraceBatch]:
    with open_text(path) as file:
        header_line, delimiter, names = _find_header(path, file)
        positions = _find_columns(path, names)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        rows: list[list[str]] = []
        lines: list[int] = []

        def make_batch() -> _TraceBatch:
            columns = [pa.array([row[index] for row in rows], pa.string()) for index in positions]
            return _TraceBatch(columns, f"{path}, line", lines)

        try:
            for row in reader:
                if not "".join(row).strip():
                    continue
                if len(row) <= max(positions) or any(row[len(names) :]):
                    raise csv.Error(f"it has {len(row)} fields, and the header has {len(names)}")
                rows.append(row)
                lines.append(header_line + reader.line_num)
                if len(rows) == _BATCH_ROWS:
                    yield make_batch()
                    rows, lines = [], []
        except csv.Error as error:
            raise UsageError(f"{path}, line {header_line + reader.line_num}: {error}") from error
        yield make_batch()


def _find_header(path: Path, file: TextIO) -> tuple[int, str, list[str]]:
    """Return the header's line number, delimiter and names. Spreadsheets may put title lines above it."""
    for line_number, line in enumerate(islice(file, _MAX_HEADER_LINE), 1):
        for delimiter in ",;\t|":
            names = next(csv.reader([line[:4096]], delimiter=delimiter, skipinitialspace=True), [])
            if sum(name.strip().casefold() in COLUMNS for name in names) > 1:
                return line_number, delimiter, names
    raise UsageError(f"{path} has no header with the columns {', '.join(COLUMNS)}")

"""Reads FSL traces: the output of `hf-stat -h`, with or without `-f`, one file for each snapshot."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from coldfold_common.errors import UsageError
from coldfold_simulator.scenario import normalize_source_name
from coldfold_simulator.traces.sampling import TracedSnapshot, TraceSampler, hash_fingerprints
from coldfold_simulator.traces.text import open_text

_NAME = re.compile(r"(.*?)[-_.]?([0-9]{4}-[0-9]{2}-[0-9]{2})")
_ROW_PREFIX = r"(?i)^\s*[0-9a-f]{2}:"
_HASH = "[0-9a-f]{2}(?::[0-9a-f]{2}){1,63}"
_ROW = rf"(?i)^\s*(?P<hash>{_HASH})\s+" r"(?P<size>[1-9][0-9]{0,9})\s+(?P<ratio>[0-9]{1,9})\s*$"
_BATCH_CHARACTERS = 16 << 20


def read_fsl(paths: Sequence[Path], sampler: TraceSampler) -> Iterator[TracedSnapshot]:
    """Yield the sampled snapshot of each file, in date order."""
    path_by_snapshot: dict[tuple[date, str], Path] = {}
    for path in paths:
        if (other_path := path_by_snapshot.setdefault(_parse_file_name(path), path)) != path:
            raise UsageError(f"{other_path} and {path} name the same source and date")
    for (day, source), path in sorted(path_by_snapshot.items()):
        yield _read_file(path, source, day, sampler)


def _parse_file_name(path: Path) -> tuple[date, str]:
    match = _NAME.match(path.name)
    try:
        return date.fromisoformat(match[2] if match else ""), normalize_source_name(match[1] if match else "")
    except ValueError:
        raise UsageError(
            f"{path}: an FSL trace's name must give its source and date, as in user000-2014-01-22.txt; "
            "a table's name ends in .csv or .parquet"
        ) from None


def _read_file(path: Path, source: str, day: date, sampler: TraceSampler) -> TracedSnapshot:
    hashes, sizes, line_offset, row_count = [], [], 0, 0
    with open_text(path) as file:
        while lines := file.readlines(_BATCH_CHARACTERS):
            texts = pa.array(lines)
            line_indexes = pc.indices_nonzero(pc.match_substring_regex(texts, _ROW_PREFIX))
            fields = pc.extract_regex(texts.take(line_indexes), _ROW)
            if fields.null_count:
                line = line_indexes[pc.index(fields.is_null(), True).as_py()].as_py()
                raise UsageError(
                    f"{path}, line {line_offset + line + 1}: {lines[line].strip()[:80]!r} "
                    "is not a hash, a size and a compression ratio"
                )
            size, ratio = (fields.field(name).cast(pa.float64()).to_numpy() for name in ("size", "ratio"))
            batch_hashes = hash_fingerprints(fields.field("hash"))
            mask = sampler.select_hashes(batch_hashes)
            hashes.append(batch_hashes[mask])
            # The file gives ten times the ratio, and a block that does not shrink is stored as it is.
            sizes.append((size * 10 / ratio.clip(10))[mask])
            line_offset, row_count = line_offset + len(lines), row_count + len(line_indexes)
    if not row_count:
        raise UsageError(f"{path} has no chunk rows: make it with hf-stat -f -h")
    return TracedSnapshot(source, day, np.concatenate(hashes), np.concatenate(sizes))

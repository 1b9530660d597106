"""Readers of the files that an agent writes for itself."""

import sqlite3
import tempfile
from contextlib import closing
from unittest.mock import patch

from coldfold_agent.blocks import seal_blocks
from coldfold_agent.listing.entries import Entry
from coldfold_agent.restore import scratch
from coldfold_agent.restore.files import RestoreTask
from coldfold_agent.spool import Spool
from coldfold_agent.submit.cache import encode_batch, read_rows
from coldfold_agent.upload.block_encoder import _read_spooled_block
from tests.damage.fleets import DamageableFleet, make_noise
from tests.damage.parsers.base import Parser, write


def make_spool_parsers(directory):
    """An upload gets from a damaged spool the block that was put there, or nothing."""
    keys = DamageableFleet(directory).add_system("nas").agent.keys
    blocks = [make_noise(value, 1000 if value == 0 else 20) for value in range(14)]
    fingerprints = list(map(keys.compute_fingerprint, blocks))
    sealed = dict(zip(fingerprints, seal_blocks(keys, fingerprints, blocks), strict=True))
    path = directory / "spool"
    with closing(Spool(path, new=True)) as spool:
        spool.add(sealed.items())
        spool.sync()
    seeds = [path.read_bytes()]
    # Small pages give a file with few unused bytes, and with the inner and overflow pages of a large one.
    with closing(sqlite3.connect(path)) as database:
        database.executescript("PRAGMA page_size = 512; VACUUM")
    seeds.append(path.read_bytes())

    def run(data):
        with closing(Spool(write(path, data))) as spool:
            for fingerprint, stored in sealed.items():
                actual = _read_spooled_block(keys, spool, fingerprint)
                assert actual == stored or (actual == b"" and data not in seeds)

    return {"spool": Parser(run, seeds)}


def parse_entries(data):
    """One for each line, with fields that reach their limits."""
    for line in data.split(b"\n"):
        value = int.from_bytes(line[:8])
        lengths = tuple((byte - 128) << 55 for byte in line)
        seconds, xattrs = value - 2**63, ((line, line[::-1]),) * (value % 3)
        yield Entry(line, value & 0xFFFF, value, value, seconds, 0, lengths=lengths, xattrs=xattrs)


def make_scratch_parsers(_):
    """These files have no name and end with the process, so the input is what they must give back."""

    def check_scratch_list(data):
        rows = [(RestoreTask(entry, entry.uid or None), entry.path) for entry in parse_entries(data[2:])]
        chunk_weight, memory_bytes = data[:2].ljust(2)
        with (
            patch.multiple(scratch, _CHUNK_WEIGHT=chunk_weight, _MEMORY_BYTES=1 + 4 * memory_bytes),
            closing(scratch.ScratchList(list[tuple[RestoreTask, bytes]])) as scratch_rows,
        ):
            for row in rows:
                scratch_rows.append(row, len(row[1]))
                # A read moves the file's position, which the next write must not trust.
                assert next(iter(scratch_rows)) == rows[0]
            both_ways = zip(scratch_rows, reversed(scratch_rows), strict=True)
            assert list(both_ways) == list(zip(rows, reversed(rows), strict=True))

    def check_link_sources(data):
        expected = {}
        with closing(scratch.LinkSources()) as names:
            for line in data.split(b"\n"):
                first, _, candidate = line.partition(b" ")
                assert names.choose_source(first, candidate) == expected.setdefault(first, candidate)

    def check_submit_rows(data):
        batches = [list(parse_entries(batch)) for batch in data.split(b" ")]
        with tempfile.SpooledTemporaryFile(256) as file:
            size_bytes = file.write(b"".join(map(encode_batch, batches)))
            read = list(read_rows(file, size_bytes, list[Entry]))
        assert read == [entry for batch in batches for entry in batch]

    lines = b"home/ann a\n\n\xff\xff\xff\xff\xff\xff\xff\xff\nhome/ann b\n1 \0\n1.0 c\n" * 3
    return {
        "scratch list": Parser(
            check_scratch_list, [b"\x40\x40" + lines, b"\0\0" + lines, b"\xff\xff" + lines]
        ),
        "link sources": Parser(check_link_sources, [lines]),
        "submit's rows": Parser(check_submit_rows, [lines]),
    }

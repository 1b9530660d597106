"""Run in a process of its own, under caps on memory and CPU time. Prints how many inputs were refused."""

import gzip
import io
import resource
import struct
import sys
import time
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from coldfold_simulator.traces.fsl import read_fsl
from coldfold_simulator.traces.sampling import TraceSampler
from coldfold_simulator.traces.tables import read_table
from tests.damage.parsers.base import Parser, is_accepted, write
from tests.damage.parsers.groups import GROUPS
from tests.damage.parsers.services import FakeApi

SPARE_BYTES = 256 << 20
CPU_SECONDS = 20
HUGE = b"\xff\xff\xff\xff"


def make_zstd_bombs():
    """4 GiB of zeros in 128 KiB: with its true size, with none, and with a size that looks harmless."""
    blocks = (struct.pack("<I", (128 << 10) << 3 | 2)[:3] + b"\0") * (1 << 15) + b"\x01\0\0"
    headers = (b"\xc0\x38" + struct.pack("<Q", 1 << 32), b"\x00\x38", b"\xc0\x38" + struct.pack("<Q", 500))
    bombs = [zstandard.FRAME_HEADER + header + blocks for header in headers]
    if zstandard.ZstdDecompressor().stream_reader(io.BytesIO(bombs[0])).read(1 << 20) != bytes(1 << 20):
        raise AssertionError("the bomb does not decompress to zeros")
    return bombs


def make_forged_lengths(seed):
    """Each top-level field, and the whole, claims to be an array, a map, text or bytes of four billion."""
    headers = [kind + HUGE for kind in (b"\xdd", b"\xdf", b"\xdb", b"\xc6")]
    value = msgspec.msgpack.decode(seed)
    fields = [b"\x81" + msgspec.msgpack.encode(name) for name in value] if isinstance(value, dict) else []
    nested = b"\x81\xa1?" + b"\x91" * 1_000_000
    return [nested, *(start + header for start in (b"", *fields) for header in headers)]


def iter_cases(directory):
    parsers = {}
    for name, group in GROUPS.items():
        (directory / name).mkdir()
        parsers |= group(directory / name)
    yield from (
        (parsers[name], bomb) for name in ("zstd frame", "compressed block") for bomb in make_zstd_bombs()
    )
    for name in (
        "commit",
        "root",
        "catalogue",
        "ledger",
        "deletion list",
        "upload plan",
        "keyring",
        "listing index",
    ):
        yield from ((parsers[name], data) for data in make_forged_lengths(parsers[name].seeds[-1]))
    yield parsers["container head"], HUGE + bytes(100)
    yield parsers["listing"], bytes(100) + HUGE
    plan = msgspec.msgpack.decode(parsers["upload plan"].seeds[-1])
    yield (
        parsers["upload plan"],
        msgspec.msgpack.encode(plan | {"run_count_column": HUGE, "slot_count_column": HUGE}),
    )
    for name in ("config", "price list", "scenario", "backup sets"):
        yield parsers[name], b"a = " * (name != "config") + b"[" * 500_000

    for name in ("executors.json", "CronJobs", "Jobs", "pods", "Job", "refusal"):
        yield parsers[name], b'{"unknown": ' + b"[" * 500_000

    # Thrift's count of rows, as the file, its row group and each column state it, becomes 2^31.
    run = parsers["index run"].seeds[0]
    footer_offset = len(run) - 8 - int.from_bytes(run[-8:-4], "little")
    rows = bytes([0x16, 2 * pq.read_metadata(pa.BufferReader(run)).num_rows])
    footer = run[footer_offset:-8].replace(rows, b"\x16\x80\x80\x80\x80\x10")
    yield parsers["index run"], run[:footer_offset] + footer + struct.pack("<I", len(footer)) + b"PAR1"
    yield parsers["index run"], run[:-8] + HUGE + b"PAR1"

    # These are set aside or reported, not raised.
    def make_strict(parser):
        return Parser(lambda data: (parser.run(data), parsers["envelope"].run(b"")), [])

    for name in (
        "manifest",
        "unprocessed recipe",
        "receipt",
        "processed recipe",
        "slot table",
        "listing page",
    ):
        yield from (
            (make_strict(parsers[name]), data) for data in make_forged_lengths(parsers[name].seeds[-1])
        )
    extents = {"address_column": struct.pack("<q", -1), "count_column": HUGE}
    yield make_strict(parsers["processed recipe"]), msgspec.msgpack.encode(extents)

    one_line = gzip.compress(b"a" * (16 << 20)) * 256
    yield (
        Parser(lambda data: list(read_table(write(directory / "t.csv.gz", data), TraceSampler())), []),
        one_line,
    )
    yield (
        Parser(lambda data: list(read_fsl([write(directory / "u-2014-01-22.gz", data)], TraceSampler())), []),
        one_line,
    )
    api = FakeApi(directory)
    for path, status, send_request in (
        ("jobs", 200, api.cluster.list_jobs),
        ("jobs", 500, api.cluster.list_jobs),
        ("log", 200, lambda: list(api.cluster.stream_log("pod"))),
    ):
        yield api.parser(path, send_request, status, {"Content-Encoding": "gzip"}), one_line


def main():
    all_cases = list(iter_cases(Path(sys.argv[1])))
    data_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + CPU_SECONDS,) * 2)
    for parser, data in all_cases:
        if is_accepted(parser, data):
            sys.exit(f"accepted: {data[:40]!r}")
    print(len(all_cases))


if __name__ == "__main__":
    main()

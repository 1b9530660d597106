import gzip
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from coldfold_common.errors import UsageError
from coldfold_simulator.generator import build_workload
from coldfold_simulator.scenario import CostScenario, SourceSpec
from coldfold_simulator.traces import loading, tables
from coldfold_storage.containers import SLOT_ENTRY_BYTES

SNAPSHOTS = {
    ("a", "2030-01-01"): [1, 2, 3, 3],
    ("b", "2030-01-02"): [3, 4],
    ("a", "2030-01-03"): [1, 5],
    ("a", "2030-01-05"): [1, 2],
}
ROWS = [
    (*name, f"ab:cd:{block:02x}", 1000 * block)
    for name, block_ids in SNAPSHOTS.items()
    for block in block_ids
]
CSV = "source,date,fingerprint,size\n" + "".join(",".join(map(str, row)) + "\n" for row in ROWS)
EXPECTED = {"days": [0, 2, 4, 1], "bytes": [6000, 6000, 3000, 7000], "new": [3, 1, 0, 1]}


def load_trace(path, **settings):
    return build_workload(CostScenario(trace=str(path), **settings))


def summarize_trace(path):
    workload = load_trace(path)
    sizes = workload.snapshot_bytes - SLOT_ENTRY_BYTES * workload.snapshot_block_count
    return {
        "days": workload.snapshots.day.tolist(),
        "bytes": sizes.tolist(),
        "new": workload.new_block_count.tolist(),
    }


def write_fsl(directory, file_header):
    for (source, day), block_ids in SNAPSHOTS.items():
        rows = (f"{file_header}ab:cd:{block:02x}\t\t{2000 * block} \t\t\t020\n" for block in block_ids)
        text = "Chunk Hash\t\tChunk Size (bytes) \tCompression Ratio (tenth)\n" + "".join(rows)
        (directory / f"{source}-{day}.64kb.hash.anon.txt.gz").write_bytes(
            gzip.compress(text.encode("latin-1"))
        )


@pytest.mark.parametrize(
    "file_header", ["", "\nFile path: /caf\xe9\nFile size: 2KB\nChunks: 1\nChunk Hash\n"]
)
def test_fsl_trace_is_loaded(tmp_path, file_header):
    write_fsl(tmp_path, file_header)
    assert summarize_trace(tmp_path) == EXPECTED


def test_parquet_accepts_binary_fingerprints(tmp_path):
    source, day, fingerprint, size = zip(*ROWS, strict=True)
    columns = {
        "size": size,
        "Source": source,
        "date": pa.array(day).cast(pa.date32()),
        "fingerprint": [b"\xff" + text.encode() for text in fingerprint],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    assert summarize_trace(tmp_path / "t.parquet") == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n\r\n"),
        "Backups, 2030\n\n" + CSV.replace(",", ";") + ";;;\n",
        CSV.replace(",", " , ").replace("source", "Source").replace("ab:cd:01", "AB:CD:01", 1),
        CSV.replace("2030-01-03", "3 Jan 2030").replace("\na,", "\nA,", 1).replace("4000", "4.0E+03"),
    ],
)
def test_csv_accepts_spreadsheet_variants(tmp_path, text):
    (tmp_path / "t.csv").write_text(text, "utf-8", newline="")
    assert summarize_trace(tmp_path / "t.csv") == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", CSV.replace("4000", "4.000").encode(), "line 7: size is '4.000'"),
        ("t.csv", CSV.replace("4000", "4,000").encode(), "line 7: it has 5 fields"),
        (
            "t.csv",
            CSV.replace("2030-01-02", "02/01/2030").encode(),
            "line 6: '02/01/2030' is not a clear date",
        ),
        ("t.csv", CSV.replace("size", "bytes").encode(), "column 'size'"),
        ("t.csv", CSV.encode("utf-16"), "UTF-8"),
        ("t.csv", CSV[:29].encode(), "no rows"),
        ("t.csv", CSV.replace("2030-01-05", "2080-01-05").encode(), "20 years"),
        ("t.parquet", b"text", "as Parquet"),
        ("a-2030-01-01.txt", b"Chunk Hash\nab:cd 10 10\nab:ce 10", "line 3"),
        ("a-2030-01-01.txt", b"Chunk Hash\n", "no chunk rows"),
        ("a-2030-01-01.gz", gzip.compress(b"ab:cd 10 10\n")[:-9], "cannot read"),
        ("a.txt", b"ab:cd 10 10\n", "source and date"),
    ],
)
def test_invalid_trace_error_names_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        load_trace(tmp_path / name)


def test_sources_get_their_settings_by_name(tmp_path):
    (path := tmp_path / "t.csv").write_text(CSV)
    sources = (SourceSpec(keep="2d"), SourceSpec(name="b", keep="9d"))
    assert load_trace(path, sources=sources).snapshots.expires.tolist() == [2, 4, 6, 10]
    with pytest.raises(UsageError, match="no source 'c'"):
        load_trace(path, sources=(SourceSpec(name="c"),))


def test_sampled_trace_approximates_full_trace(tmp_path, monkeypatch):
    fingerprints = random.Random(1).sample(range(10**12), 30_000)
    rows = (
        f"a,2030-01-0{day + 1},{block},100\n"
        for day in range(2)
        for block in fingerprints[day * 10_000 :][:20_000]
    )
    (path := tmp_path / "t.csv").write_text("source,date,fingerprint,size\n" + "".join(rows))
    monkeypatch.setattr(tables, "MAX_ROWS_IN_MEMORY", 30_000)
    monkeypatch.setattr(loading, "MAX_LIFETIMES", 5_000)
    workload = load_trace(path)
    assert len(workload.groups.block_count) == 3
    assert (workload.new_block_count * workload.scale).tolist() == pytest.approx([20_000, 10_000], rel=0.06)

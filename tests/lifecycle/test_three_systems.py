"""The main path through the command line: three systems, real files, Spark and SeaweedFS.

THREE_SYSTEMS_MEGABYTES and THREE_SYSTEMS_FILES scale it up, and THREE_SYSTEMS_FROM names more directories
to take files from, separated by colons.
"""

import filecmp
import os
import shutil
import sys
from pathlib import Path

from coldfold_storage import layout
from coldfold_storage.containers import read_embedded_slot_table
from coldfold_storage.store.locations import open_backend
from tests.harness import run_coldfold, run_coldfold_json

BINARY_BYTES = int(os.environ.get("THREE_SYSTEMS_MEGABYTES", "12")) * 10**6
SMALL_FILES = int(os.environ.get("THREE_SYSTEMS_FILES", "300"))
SOURCE_DIRECTORIES = [sys.prefix, *filter(None, os.environ.get("THREE_SYSTEMS_FROM", "").split(":"))]
SYSTEMS = ("nas", "web", "db")
SECRET_NAME, SECRET = "salaries-of-the-board.txt", b"The chair is paid in gold doubloons.\n"
SPARK = ("--engine", "spark", "--master", "local-cluster[2,1,1024]")
WITHOUT_KEY = {"COLDFOLD_PASSWORD": None}
LONG_TIMEOUT = {"timeout": 3600}


def collect_real_files():
    """Compiled programs and libraries, and small files of any kind."""
    binaries, small, binary_bytes = [], [], 0
    for path in (path for directory in SOURCE_DIRECTORIES for path in Path(directory).rglob("*")):
        if binary_bytes >= BINARY_BYTES and len(small) >= SMALL_FILES:
            return binaries, small
        if path.is_symlink() or not path.is_file():
            continue
        if (size_bytes := path.stat().st_size) < 64 << 10:
            small += [path] * (len(small) < SMALL_FILES)
        elif binary_bytes < BINARY_BYTES and size_bytes < BINARY_BYTES // 4:
            with path.open("rb") as file:
                if file.read(4) in (b"\x7fELF", b"PK\3\4"):
                    binaries.append(path)
                    binary_bytes += size_bytes
    raise AssertionError(f"only {binary_bytes:,} bytes of binaries and {len(small):,} small files were found")


def copy_files(directory, files):
    for path in files:
        target = directory / path.relative_to("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)


def list_files(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file())


def test_three_systems_share_their_blocks_and_restore(tmp_path, seaweed_bucket, java, monkeypatch):
    monkeypatch.setenv("COLDFOLD_REPOSITORY", seaweed_bucket)
    monkeypatch.setenv("SPARK_WORKER_DIR", str(tmp_path / "spark"))
    binaries, small = collect_real_files()
    files = binaries + small
    for index, system in enumerate(SYSTEMS):
        copy_files(tmp_path / system, [path for n, path in enumerate(files) if n % 4 != index])
        (tmp_path / system / SECRET_NAME).write_bytes(SECRET)
    run_coldfold("init")

    def run_agent(system, *arguments, state="state"):
        environment = {"COLDFOLD_SYSTEM": system, "COLDFOLD_STATE_DIR": tmp_path / f"{system}-{state}"}
        return run_coldfold_json(*arguments, env=environment, **LONG_TIMEOUT)

    planned = []
    # The second batch meets the first one's index, which the other engine must be able to use.
    for batch, engine in ((SYSTEMS, SPARK), (SYSTEMS[:1], ())):
        if planned:
            copy_files(tmp_path / "nas", files[::4])
            (tmp_path / "nas" / "new").write_bytes(SECRET * 2)
        for system in batch:
            run_agent(system, "submit", tmp_path / system)
        planned.append(run_coldfold_json("dedup", *engine, env=WITHOUT_KEY, **LONG_TIMEOUT)["counts"])
        for system in batch:
            run_agent(system, "upload")
        run_coldfold("finalize", env=WITHOUT_KEY)
    assert [item["state"] for item in run_coldfold_json("snapshots", env=WITHOUT_KEY)] == ["ready"] * 4

    for system in SYSTEMS:
        source, target = tmp_path / system, tmp_path / "restored"
        run_agent(system, "restore", "latest", "--target", target, state="empty")
        restored = target / source.relative_to("/")
        assert list_files(restored) == list_files(source)
        assert filecmp.cmpfiles(source, restored, list_files(source), shallow=False)[1:] == ([], [])
        shutil.rmtree(target)

    store = open_backend(seaweed_bucket)
    objects = list(store.list(""))
    containers = [info for info in objects if info.key.startswith(layout.DATA)]
    uploaded = [
        fingerprint
        for info in containers
        for fingerprint in read_embedded_slot_table(
            store, info.key.split("/")[1], layout.parse_container_id(info.key)
        ).fingerprints.tolist()
    ]
    source_bytes = sum(
        (tmp_path / s / name).stat().st_size for s in SYSTEMS for name in list_files(tmp_path / s)
    )
    print(
        f"{len(binaries):,} binaries of {sum(path.stat().st_size for path in binaries):,} bytes and "
        f"{len(small):,} small files; {source_bytes:,} bytes on the three systems; "
        f"{sum(item['blocks'] for item in planned):,} blocks submitted, {len(uploaded):,} uploaded; "
        f"{sum(info.size_bytes for info in objects):,} bytes stored in {len(containers)} containers"
    )
    assert len(uploaded) == len(set(uploaded)) == sum(item.get("blocks_to_upload", 0) for item in planned)
    assert planned[0]["blocks_to_upload"] < planned[0]["blocks"] * 0.6
    assert planned[1]["blocks_to_upload"] == 1

    samples = [path.read_bytes()[-2000:-1960] for path in binaries[:3] + small[:200:20]]
    plaintext_markers = [
        SECRET_NAME.encode(),
        SECRET[:20],
        b"site-packages",
        *(s for s in samples if len(set(s)) > 15),
    ]
    for info in objects:
        content = info.key.encode() + bytes(store.get(info.key))
        assert not [item for item in plaintext_markers if item in content], info.key

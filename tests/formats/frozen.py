"""Makes the frozen repository of a new format version: `python -m tests.formats.frozen`.

An archive that is committed is never made again. Later releases must open it as it is.
"""

import datetime
import io
import tarfile
import tempfile
from contextlib import nullcontext
from pathlib import Path

from coldfold_agent.keys.passphrases import rotate_keys
from coldfold_agent.submit.request import StreamSource
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage import layout
from coldfold_storage.config import ChunkSizes
from coldfold_storage.envelope import FORMAT_VERSION
from coldfold_storage.policy import Policy, PriceList, StorageClass
from coldfold_storage.runtime import DAY
from tests.harness import Fleet, make_random_bytes

TEXT = b"".join(b"line %d\n" % number for number in range(3000))
FILES = {
    "archive": {
        "shared": make_random_bytes(9000, 1),
        "text": TEXT,
        "zeros": bytes(20_000),
        "deep/\udcff\n": b"",
        "cut": make_random_bytes(9000, 2)[::-1][:4000],
    },
    "busy": {"shared": make_random_bytes(9000, 1), "own": make_random_bytes(6000, 3)},
}
STREAM = make_random_bytes(12_000, 4)


def get_archive_path(version):
    return Path(__file__).with_name(f"repository-v{version}.tar.gz")


def make_two_class_policy():
    classes = (StorageClass("HOT", 0.02), StorageClass("COLD", 0.004, retrieval_per_gb=0.03))
    return Policy(PriceList("test", datetime.date(2027, 1, 2), classes), classes, container_bytes=4096)


def write_archive(directory):
    chunking = ChunkSizes(256, 1024, 4096)
    fleet = Fleet(
        directory,
        location=directory / "repository",
        policy=make_two_class_policy(),
        chunking=chunking,
        part_blocks=16,
    )
    archive = fleet.add_system("archive").write_files(
        FILES["archive"] | {"cut": make_random_bytes(9000, 2)[::-1]}
    )
    old = archive.backup(keep="100y", restores_per_year=0)
    archive.write(FILES["archive"]).backup(keep="100y", restores_per_year=0, tags=["kept"])
    rotate_keys(archive.agent.keys)
    busy = fleet.add_system("busy").write_files(FILES["busy"])
    busy.backup(keep="30d", restores_per_year=500)

    forget_snapshots(
        fleet.repository, lambda snapshots: [snapshot for snapshot in snapshots if snapshot.id == old]
    )
    fleet.runtime.sleep(8 * DAY)
    report = run_batch_gc(fleet.repository, LocalEngine(fleet.runtime))
    assert report.counts["containers_rewritten"]

    stream = StreamSource("dump", lambda: nullcontext(io.BytesIO(STREAM).read))
    busy.submit(stream=stream, series="dumps")
    fleet.dedup()
    # As an upload leaves it that stopped before its last container and its receipt.
    store = fleet.repository.store
    busy.upload()
    store.delete([info.key for info in store.list(layout.RECEIPTS)])
    store.delete([list(store.list(f"{layout.DATA}busy/"))[-1].key])

    with tarfile.open(get_archive_path(FORMAT_VERSION), "x:gz") as tar:
        tar.add(directory / "repository", "repository")
        tar.add(busy.state_dir, "state")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        write_archive(Path(temporary))

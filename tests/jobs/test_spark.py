import os
import random
import socket
import subprocess
import sys
import tempfile

import pytest

from coldfold_common.errors import DamageError
from coldfold_jobs.engines.spark import SparkEngine
from tests.jobs.recipes_only import SyntheticRepository
from tests.jobs.reference import check_against_reference
from tests.kubernetes.chart import wait_until


@pytest.fixture
def spark(java, tmp_path, monkeypatch):
    """An engine started in a directory with modules that must not be imported."""
    for module in ("jobs", "numpy", "pyspark", "coldfold_jobs"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('imported from the working directory')")
    monkeypatch.chdir(tmp_path)
    engine = SparkEngine("local[2]")
    yield engine
    engine.close()


def make_seeded_batches():
    rng = random.Random(7)

    def make_snapshot():
        return rng.choice("abc"), [rng.randrange(400) for _ in range(rng.choice([0, 5, 150]))]

    return [([make_snapshot() for _ in range(5)], finishes) for finishes in (True, False, True)]


def test_both_engines_give_the_same_result(spark, tmp_path):
    results = []
    for name, engine in (("local", None), ("spark", spark)):
        repo = SyntheticRepository(str(tmp_path / name), engine=engine, bucket_entries=256)
        addresses = check_against_reference(repo, make_seeded_batches())
        repo.forget(
            *[name for name, _ in sorted(repo.read_state().snapshots.items(), key=get_creation_time)][::2]
        )
        plan = repo.gc().plan
        assert plan.containers_rewritten
        survivors = [name for name, _ in sorted(repo.read_state().snapshots.items(), key=get_creation_time)]
        after_gc = [(repo.read_addresses(name), repo.restore_fingerprints(name)) for name in survivors]
        results.append((addresses, plan.bytes_freed, after_gc, repo.read_state().index.row_count))
    assert results[0] == results[1]

    def inspect_import_path(_):
        from pyspark import SparkFiles

        # Outside local mode, the directory of SparkFiles is the executor's working directory.
        return sys.flags.safe_path, SparkFiles.getRootDirectory() in sys.path

    assert spark.start(1).parallelize([0], 1).map(inspect_import_path).collect() == [(True, False)]

    repo.truncate_object(
        repo.read_state().snapshots[max(survivors, key=lambda n: len(repo.read_addresses(n)))].parts[0].key
    )
    with pytest.raises(DamageError, match=r"^runs/.* is damaged.*forget the snapshot$"):
        repo.gc()


def test_worker_exits_silently_when_its_executor_disconnects(spark):
    """The test acts as the executor, because a real one usually kills the worker before it can print."""
    module = spark.start(1).getConf().get("spark.python.daemon.module", "pyspark.daemon")
    spark_environment = {
        "PYTHON_UNIX_DOMAIN_ENABLED": "true",
        "PYTHON_WORKER_FACTORY_SOCK_DIR": tempfile.gettempdir(),
        "PYTHON_DAEMON_KILL_WORKER_ON_FLUSH_FAILURE": "1",
        "SPARK_REUSE_WORKER": "1",
        "PYTHONSAFEPATH": "1",
    }
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", module]
    with subprocess.Popen(command, env=os.environ | spark_environment, **pipes) as daemon:
        with socket.socket(socket.AF_UNIX) as executor:
            executor.connect(daemon.stdout.read(int.from_bytes(daemon.stdout.read(4))))
            worker = int.from_bytes(executor.recv(4))
        wait_until(lambda: not os.path.exists(f"/proc/{worker}"), timeout_seconds=30)
        assert daemon.communicate()[1] == b""


def get_creation_time(item):
    return item[1].manifest.created

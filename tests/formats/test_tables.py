"""Other programs read the Delta tables."""

import re
from pathlib import Path

import duckdb
from deltalake import DeltaTable

from coldfold_storage import layout
from coldfold_storage.tables.delta import make_log_keys
from tests.jobs.recipes_only import SyntheticRepository, make_fingerprints

DOCUMENTED = re.search(r"```python\n(.*?)```", Path("docs/format.md").read_text(), re.DOTALL)[1]


def read_delta_table(directory, name):
    return DeltaTable(directory / "tables" / name).to_pyarrow_table(engine="datafusion")


def test_duckdb_answers_the_documented_query(tmp_path, monkeypatch):
    repo = SyntheticRepository(str(tmp_path))
    repo.backup("web", make_fingerprints(range(30)))
    repo.backup("db", make_fingerprints(range(20, 40)))
    monkeypatch.setenv("COLDFOLD_REPOSITORY", str(tmp_path))
    variables = {}
    exec(DOCUMENTED, variables)
    assert [(row[0], row[-1]) for row in variables["result"].fetchall()] == [
        (system, repo.sum_stored_bytes(f"{layout.DATA}{system}/")) for system in ("db", "web")
    ]


def test_tables_follow_the_commits_through_growth_gc_and_a_lost_log_entry(tmp_path):
    repo = SyntheticRepository(str(tmp_path), bucket_entries=16)
    names = [repo.backup("a", make_fingerprints(range(n * 20, n * 20 + 30)), tags=("x",)) for n in range(3)]
    assert (
        DeltaTable(tmp_path / "tables/index", version=0).to_pyarrow_table(engine="datafusion").num_rows == 30
    )
    repo.forget(*names[:2])
    repo.gc()
    repo.store.delete(make_log_keys("index", repo.read_state().index.version))
    repo.gc()

    index, containers = read_delta_table(tmp_path, "index"), read_delta_table(tmp_path, "containers")
    assert sorted(index["fingerprint"].to_pylist()) == sorted(make_fingerprints(range(40, 70)))
    query = "SELECT count(*) FROM index JOIN containers ON address >> 16 = container"
    assert duckdb.sql(query).fetchall() == [(containers["slots"].to_numpy().sum(),)] == [(30,)]
    (row,) = read_delta_table(tmp_path, "snapshots").to_pylist()
    assert (row["id"], row["state"], row["tags"]) == (names[2], "ready", ["x"])
    assert len(repo.list_keys("tables/index/_delta_log/")) == 2

"""Backup, GC and restore through the command line on each kind of server, with classes."""

import random
from functools import partial

import pytest

from tests.harness import read_files, run_coldfold, run_coldfold_json


@pytest.mark.parametrize(
    ("kind", "provider", "hot", "cold"),
    [("azurite", "azure", "Hot", "Cold"), ("seaweed", "aws", "STANDARD", "GLACIER_IR")],
)
def test_backup_gc_and_restore(request, tmp_path, kind, provider, hot, cold):
    location, server = request.getfixturevalue(f"{kind}_bucket"), request.getfixturevalue(f"{kind}_server")
    run, run_json = (
        partial(run_coldfold, repository=location),
        partial(run_coldfold_json, repository=location),
    )

    def get_container_classes():
        return {
            key: name for key, name in server.get_storage_classes(location).items() if key.startswith("data/")
        }

    source, rng = tmp_path / "source", random.Random(1)
    source.mkdir()
    for name, size_bytes in {"kept": 2 << 20, "dropped": 12 << 20}.items():
        (source / name).write_bytes(rng.randbytes(size_bytes))
    run("init", "--provider", provider, "--classes", f"{hot},{cold}")
    run("backup", source, "--restores-per-year", 200)
    before = get_container_classes()
    assert set(before.values()) == {hot}

    (source / "dropped").unlink()
    run("backup", source, "--restores-per-year", 0, "--accept-shrink")
    run("forget", run_json("snapshots")[0]["id"])
    plan = run_json("gc", "--grace", "0s", "--in-region")["plan"]
    assert plan["containers_rewritten"] == 1 and plan["bytes_freed"] > 11 << 20
    after = get_container_classes()
    assert set(after.values()) == {cold} and not after.keys() & before.keys()
    assert {name for key, name in server.get_storage_classes(location).items() if key not in after} == {hot}

    target = tmp_path / "target"
    run("restore", "latest", "--target", target, env={"COLDFOLD_STATE_DIR": tmp_path / "new-state"})
    assert read_files(target / source.relative_to("/")) == read_files(source)


@pytest.mark.parametrize(("kind", "location"), [("azurite", "az://absent"), ("moto", "s3://absent")])
def test_a_missing_bucket_is_one_line(request, kind, location):
    request.getfixturevalue(f"{kind}_bucket")
    for verb in ("init", "snapshots"):
        assert run_coldfold(verb, repository=f"{location}/prefix", expected_exit_code=1).stderr == (
            f"coldfold: the bucket {location} does not exist: check its name, or create it\n"
        )

"""The `check` and `repair` commands, and the script in the disaster recovery guide."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from coldfold.workflows.jobs import read_newest_reports
from coldfold_storage.commits import read_newest_commit
from tests.damage.fleets import build_two_system_fleet
from tests.harness import PASSPHRASE, read_files, run_coldfold, run_coldfold_json

GUIDE = Path(__file__).parents[2] / "docs/safety.md"


def test_recovery_guide_restores_every_series_without_the_site_or_derived_metadata(tmp_path):
    bucket = tmp_path / "backups/site"
    fleet, nas, _ = build_two_system_fleet(tmp_path / "site", location=bucket)
    second_series_id = fleet.backup("nas", {"dump": b"second series"}, series="database")
    commit = read_newest_commit(fleet.store)
    fleet.store.delete(
        [
            commit.root_key,
            "config",
            fleet.list_keys("keys/")[0],
            *fleet.list_keys("tables/", "slots/", "commits/"),
        ]
    )
    shutil.rmtree(tmp_path / "site")
    (tmp_path / "root").mkdir()
    (tmp_path / "root/passphrase").write_text(PASSPHRASE)

    script = "".join(re.findall(r"```sh\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    script = re.sub(r"s3:/(?=/)|(?=/root/|/srv/)", str(tmp_path), script)
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(["sh", "-ec", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for snapshot_id in (nas, second_series_id):
        recovered = read_files(tmp_path / "srv/recovered" / snapshot_id)
        assert {Path(name).name: data for name, data in recovered.items()} == fleet.expected[snapshot_id]
        assert fleet.get_snapshot(snapshot_id).held
    assert "exit code" not in result.stdout and fleet.list_snapshots("nas")[-1].new_blocks == 0
    assert result.stdout.endswith("no damage found\n")


def test_cli_estimates_reports_records_and_repairs_damage(tmp_path):
    fleet, nas, _ = build_two_system_fleet(tmp_path, location=tmp_path / "bucket")
    key, offset = fleet.locate_file(nas, "own")
    file = tmp_path / "bucket" / key
    intact = file.read_bytes()
    file.chmod(0o600)
    file.write_bytes(intact[:offset] + b"rot" + intact[offset + 3 :])
    keyless = {"repository": fleet.location, "env": {"COLDFOLD_PASSWORD": None}}

    result = run_coldfold("check", "--checksums", "--report", repository=fleet.location, expected_exit_code=6)
    assert re.search(r"reading .* from \d+ containers costs \$", result.stderr)
    assert f"damage: {key} is damaged" in result.stdout
    assert re.search(rf"snapshot {nas} of nas: 1 of its blocks cannot be read\n  /.*/own\n", result.stdout)
    (stored,) = read_newest_reports(fleet.repository)
    assert stored.damage_found and "/own" not in str(stored)

    file.write_bytes(intact)
    assert run_coldfold_json("repair", **keyless)["price"]["containers"] == 1
    fleet.assert_intact()
    assert "no passphrase" in run_coldfold("check", "--read-data", expected_exit_code=2, **keyless).stderr

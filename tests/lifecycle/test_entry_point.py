import subprocess
import sys
from pathlib import Path

import pytest

from coldfold_storage.runtime import Runtime
from tests.harness import COMMAND, Fleet, make_environment, run_coldfold, run_coldfold_json


@pytest.fixture
def agent_system(tmp_path):
    fleet = Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository")
    return fleet.add_system("test").write_files({"file": b"content"})


@pytest.mark.parametrize("command", [COMMAND, [Path(sys.executable).with_name("coldfold")]])
def test_modules_in_the_working_directory_are_not_imported(agent_system, command):
    for name in ("numpy", "jobs", "typer", "json"):
        (agent_system.source / f"{name}.py").write_text(f"raise SystemExit('imported {name}.py')")
    result = subprocess.run(
        [*command, "backup", ".", "--series", "home"],
        cwd=agent_system.source,
        env=make_environment(agent_system.fleet.location),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "is ready" in result.stdout, result.stderr


def test_merged_json_results_use_the_encoded_field_names(agent_system, tmp_path):
    location = agent_system.fleet.location
    backup = run_coldfold_json("backup", agent_system.source, repository=location)
    assert {"id", "problem", "lost", "system", "files", "uploaded", "tries"} <= backup.keys()
    restore = run_coldfold_json("restore", "latest", "-t", tmp_path / "target", repository=location)
    assert {"dollars", "series", "passed_over"} <= restore.keys()


def test_json_in_a_source_command_does_not_select_json_errors(tmp_path):
    arguments = ("backup", "--patience", "soon", "--stdin-from-command", "--", "echo", "--json")
    result = run_coldfold(*arguments, repository=tmp_path, expected_exit_code=2)
    assert result.stderr.startswith("coldfold: 'soon' is not a duration")

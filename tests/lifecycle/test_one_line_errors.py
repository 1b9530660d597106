import pytest

from coldfold_storage.runtime import Runtime
from tests.harness import Fleet, run_coldfold
from tests.lifecycle.prelude import run_with_prelude


@pytest.fixture
def agent_system(tmp_path, monkeypatch):
    monkeypatch.setenv("COLDFOLD_REPOSITORY", str(tmp_path / "repository"))
    system = (
        Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository")
        .add_system("nas")
        .write_files({"f": b"1"})
    )
    system.submit()
    return system


def test_a_wrong_passphrase_is_a_one_line_error(agent_system):
    (line,) = run_coldfold(
        "backup", agent_system.source, env={"COLDFOLD_PASSWORD": "wrong"}, expected_exit_code=4
    ).stderr.splitlines()
    assert "wrong passphrase" in line
    assert "--password-file" in line


@pytest.mark.parametrize("java_home", [None, "nowhere"])
def test_missing_java_is_a_one_line_error(agent_system, tmp_path, java_home):
    environment = {"JAVA_HOME": java_home and tmp_path / java_home, "PATH": tmp_path}
    (line,) = run_coldfold(
        "dedup", "--engine", "spark", env=environment, expected_exit_code=1
    ).stderr.splitlines()
    assert "needs Java 25" in line
    assert "--engine local" in line


def test_a_missing_extra_is_a_one_line_error(agent_system):
    result = run_with_prelude("import sys; sys.modules['pyspark'] = None", "dedup", "--engine", "spark")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "pip install '.[spark]'" in line

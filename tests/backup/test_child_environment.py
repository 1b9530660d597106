"""No child process inherits a passphrase."""

from tests.harness import PASSPHRASE, run_coldfold

NEW_PASSPHRASE = "another passphrase"


def assert_has_no_passphrase(environment_file):
    variables = environment_file.read_text()
    assert "COLDFOLD_REPOSITORY=" in variables
    assert PASSPHRASE not in variables and NEW_PASSPHRASE not in variables


def test_hooks_and_command_inherit_no_passphrase(disk_system, tmp_path):
    (tmp_path / "sets.toml").write_text(
        f'[sets.db]\ncommand = ["sh", "-c", "env | tee {tmp_path}/command"]\n'
        f'before = "env > {tmp_path}/before"\nafter = "env > {tmp_path}/after"\n'
    )
    variables = {"COLDFOLD_NEW_PASSWORD": NEW_PASSPHRASE}
    run_coldfold(
        "tick", "--config", tmp_path / "sets.toml", repository=disk_system.fleet.location, env=variables
    )
    for name in ("before", "command", "after"):
        assert_has_no_passphrase(tmp_path / name)


def test_spark_jvm_inherits_no_passphrase(disk_system, tmp_path):
    java = tmp_path / "jdk/bin/java"
    java.parent.mkdir(parents=True)
    java.write_text(f"#!/bin/sh\nenv > {tmp_path}/jvm\nexit 1\n")
    java.chmod(0o755)
    disk_system.write_files({"file": b"content"}).submit()
    variables = {"COLDFOLD_NEW_PASSWORD": NEW_PASSPHRASE, "JAVA_HOME": tmp_path / "jdk"}
    run_coldfold(
        "dedup",
        "--engine",
        "spark",
        repository=disk_system.fleet.location,
        env=variables,
        expected_exit_code=1,
    )
    assert_has_no_passphrase(tmp_path / "jvm")

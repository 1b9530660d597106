"""docs/commands.md lists every command, and its JSON types match what the commands print."""

import json
import re
from pathlib import Path

import msgspec
import pytest
from typer.testing import CliRunner

from coldfold.cli.main import COMMAND_NAMES, build_app
from tests.harness import run_coldfold

DOC = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
ROWS = re.findall(r"^\| ([`*].*?) \| (.*) \|$", DOC.partition("## JSON")[2], re.MULTILINE)
COMMANDS = {name: value for names, value in ROWS for name in re.findall(r"`(.+?)`", names)}
SHAPES = {name.strip("*"): value for name, value in ROWS if name.startswith("*")}


def parse_fields(description, used_shapes):
    """Return each field's type description, or "", and add the types that occur to `used_shapes`."""
    fields = {}
    for name, nested, shape in re.findall(r"`(\w+)`(?:: ((?:list of )?\*\w+\*))?|\*(\w+)\*", description):
        if shape:
            used_shapes.add(shape)
        fields |= parse_fields(SHAPES[shape], used_shapes) if shape else {name: nested}
    return fields


def check_shape(value, description, used_shapes):
    if description.startswith("list of "):
        assert isinstance(value, list)
        for item in value:
            check_shape(item, description.removeprefix("list of "), used_shapes)
    elif description and value is not None:
        fields = parse_fields(description, used_shapes)
        assert set(value) == set(fields), description
        for name, nested in fields.items():
            check_shape(value[name], nested, used_shapes)


def make_null_fields(struct):
    return {field.encode_name: None for field in msgspec.structs.fields(struct)}


def test_every_command_is_listed():
    assert set(re.findall(r"^\| `(\w+)` \|", DOC.partition("## ")[0], re.MULTILINE)) == set(COMMAND_NAMES)
    assert {name.split()[0] for name in COMMANDS} == set(COMMAND_NAMES) - {"cat"}


def test_documented_json_types_match_the_output(tmp_path, monkeypatch):
    from coldfold.workflows.demo import DemoReport
    from coldfold_jobs.kubernetes.runs import (
        ClusterJobResult,
        ClusterOverview,
        ExecutorView,
        RunView,
        ScheduleView,
    )

    monkeypatch.chdir(tmp_path)
    variables = {
        "REPOSITORY": "repository",
        "SYSTEM": "nas",
        "PASSWORD": "first passphrase",
        "NEW_PASSWORD": "second passphrase",
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"COLDFOLD_{name}", value)
    Path("source").mkdir()
    Path("source/file").write_text("one")
    Path("sets.toml").write_text('run_jobs = true\n[sets.all]\npaths = ["source"]\n')
    app, used_shapes, tested_commands = build_app(), set(), set()

    def run_command(command, *arguments):
        # `status` prints its result and then fails, since the first snapshot is not ready yet.
        may_fail = command == "status"
        result = CliRunner().invoke(app, [*command.split(), *arguments, "--json"], catch_exceptions=may_fail)
        value = json.loads(result.stdout)
        check_shape(value, COMMANDS[command], used_shapes)
        tested_commands.add(command)
        return value

    run_command("init", "--provider", "aws")
    run_command("submit --dry-run", "source")
    run_command("backup --dry-run", "source")
    old = run_command("submit", "source", "--series", "all")["id"]
    for command in ("dedup", "status", "upload", "finalize"):
        run_command(command)
    Path("source/file").write_text("two")
    run_command("backup", "source", "--series", "all")
    run_command("tick", "--config", "sets.toml", "--now")
    for command in ("ls", "ls --omitted", "costs"):
        run_command(command, "latest")
    run_command("diff", old, "latest")
    run_command("restore", old, "--target", "target")
    unfinished_id = run_command("submit", "source", "--series", "all")["id"]
    skipped = run_command("restore", "latest", "--target", "target", "--dry-run")["passed_over"]
    assert [snapshot["id"] for snapshot in skipped] == [unfinished_id]
    for command in ("forget", "forget --undo", "hold"):
        run_command(command, old)
    for command in ("snapshots", "gc", "check", "repair", "doctor", "key list", "key rotate"):
        run_command(command)
    run_command("expire", old, "--keep", "1y")
    run_command("retire", "nas")
    run_command("key remove", run_command("key add")["id"])
    assert run_command("cluster metrics")["reports"]
    run_command("estimate", "source")
    run_command("simulate", "--size", "1GiB", "--years", "0.1")
    # These commands need a cluster or are slow, so their result types are checked instead.
    schedule = make_null_fields(ScheduleView) | {"runs": [make_null_fields(RunView)]}
    for command, value in {
        "cluster run": make_null_fields(ClusterJobResult),
        "cluster run --detach": {"job": None},
        "cluster status": make_null_fields(ClusterOverview)
        | {"schedules": [schedule], "executors": [make_null_fields(ExecutorView)]},
        "demo": make_null_fields(DemoReport),
    }.items():
        check_shape(value, COMMANDS[command], used_shapes)
        tested_commands.add(command)
    assert (tested_commands, used_shapes) == (set(COMMANDS), set(SHAPES))


@pytest.mark.parametrize(("typed", "offered"), [("resto", "restore"), ("restore --overw", "--overwrite")])
def test_shell_completes_commands_and_flags(typed, offered):
    words = {"COMP_WORDS": f"coldfold {typed}", "COMP_CWORD": len(typed.split())}
    assert run_coldfold(env={"_COLDFOLD_COMPLETE": "complete_bash", **words}).stdout.split() == [offered]

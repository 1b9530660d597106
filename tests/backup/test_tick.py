import shutil
import time

import pytest

from coldfold.workflows.backup_sets import load_settings
from coldfold.workflows.tick import TickRunner
from coldfold_agent.locks import acquire_tick_lock
from coldfold_common.errors import BusyError, UsageError
from coldfold_storage.runtime import DAY, HOUR
from tests.harness import make_random_bytes

FILES = '[sets.files]\npaths = "source"\n'


@pytest.fixture
def tick(fleet, agent_system, monkeypatch):
    monkeypatch.chdir(agent_system.source.parent)
    monkeypatch.setattr("time.localtime", time.gmtime)
    agent_system.write_files({"file": make_random_bytes(3000)})

    def run(config, *names, **options):
        file = agent_system.source.parent / "backup.toml"
        file.write_text(config)
        fleet.runtime.sleep(1)
        return TickRunner(agent_system.agent, load_settings(file), file).run(names, **options)

    return run


def get_actions(tick_result):
    return [result.action for result in tick_result.sets]


def test_a_set_runs_once_a_period_even_if_the_state_directory_is_lost(fleet, agent_system, tick):
    config = FILES + 'at = "02:00"\n[sets.weekly]\npaths = ["source"]\nevery = "1w"\n'
    assert get_actions(tick(config, dry_run=True)) == ["due", "due"]
    assert get_actions(tick(config)) == ["submitted", "submitted"]
    fleet.dedup()
    shutil.rmtree(agent_system.state_dir)
    tick_result = tick(config)
    assert (get_actions(tick_result), tick_result.exit_code) == (["not due", "not due"], 0)
    fleet.finalize()
    assert [agent_system.restore_and_read(item.id) for item in fleet.list_snapshots()] == [
        agent_system.read_files()
    ] * 2
    for pause, expected in [(2 * HOUR, "submitted"), (DAY - HOUR, "not due"), (HOUR, "submitted")]:
        fleet.runtime.sleep(pause)
        assert get_actions(tick(config)) == [expected, "not due"]
    assert get_actions(tick(config, "weekly", ignore_schedule=True)) == ["submitted"]


def test_a_partial_snapshot_is_retried_with_staging(fleet, agent_system, tick):
    tick(FILES + "stage = false")
    agent_system.write_files({"file": make_random_bytes(3000, 1)})
    for _ in range(4):
        fleet.dedup()
        if get_actions(tick(FILES)) == ["submitted"]:
            break
    files = agent_system.read_files()
    agent_system.write_files({"file": None})
    assert tick("run_jobs = true\n" + FILES).exit_code == 0
    assert [item.state for item in fleet.list_snapshots()] == ["partial", "ready"]
    assert agent_system.restore_and_read(fleet.list_snapshots()[-1].id) == files


@pytest.mark.parametrize("stage", ["", "stage = false\n"])
def test_files_that_the_after_hook_deletes_are_staged(fleet, agent_system, tick, stage):
    hooks = 'before = "echo $COLDFOLD_SET > source/dump"\nafter = ["rm", "source/dump"]\n'
    tick_result = tick("run_jobs = true\n" + FILES + hooks + stage)
    assert agent_system.restore_and_read(tick_result.sets[0].snapshot.id) == {
        **agent_system.read_files(),
        "dump": b"files\n",
    }


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ('paths = "source"\nbefore = "false; true"', "exit code 1"),
        ('paths = "source"\nbefore = "sleep 60"\nhook_timeout = "0.2s"', "hook_timeout"),
        ('paths = "source"\nbefore = ["no-such-program"]', "cannot run"),
        ('paths = "absent"', "No such file"),
        ('command = ["sh", "-c", "echo half; exit 9"]', "exit code 9"),
    ],
)
def test_a_set_that_fails_cleans_up_and_does_not_stop_the_next(fleet, agent_system, tick, failure, cause):
    tick_result = tick(f'[sets.bad]\n{failure}\nafter = "echo $COLDFOLD_RESULT > result"\n{FILES}')
    assert (tick_result.exit_code, get_actions(tick_result)) == (1, ["due", "submitted"])
    assert cause in tick_result.errors[0]
    assert (agent_system.source.parent / "result").read_text() == "failed\n"
    assert [item.manifest.series for item in fleet.list_snapshots()] == ["files"]


def test_a_concurrent_tick_is_busy(agent_system, tick):
    with acquire_tick_lock(agent_system.agent, ["files"]), pytest.raises(BusyError):
        tick(FILES)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("", "sets"),
        ("[sets]", "no set"),
        ("[sets.a]", "either `paths` or `command`"),
        (FILES + 'exlude = "*.tmp"', "exlude"),
        (FILES + 'every = "5s"', "at least"),
        (FILES + 'at = "25:00"', "23:59"),
        ('job_timeout = "soon"\n' + FILES, "not a duration"),
    ],
)
def test_a_configuration_error_is_reported(tick, config, cause):
    with pytest.raises(UsageError, match=cause):
        tick(config)

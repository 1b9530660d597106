"""`tick` retries, isolates and reports failures."""

import os
import sqlite3
import sys
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

from coldfold.workflows.backup_sets import load_settings
from coldfold.workflows.tick import MAX_STALLED_SNAPSHOTS, TickRunner
from coldfold_agent.submit import staging
from coldfold_storage.lifecycle import is_complete
from coldfold_storage.runtime import DAY, Runtime
from tests.harness import Fleet, make_random_bytes, run_coldfold

FILES = '[sets.files]\npaths = "source"\n'


@pytest.fixture(autouse=True)
def _use_utc(monkeypatch):
    monkeypatch.setattr("time.localtime", time.gmtime)


def write_config(system, config):
    path = system.source.parent / "backup.toml"
    path.write_text(config)
    return path


def run_tick(system, config, agent=None):
    path = write_config(system, config)
    system.fleet.runtime.sleep(1)
    system.warnings.clear()
    return TickRunner(agent or system.agent, load_settings(path), path).run()


def get_actions(tick_result):
    return [result.action for result in tick_result.sets]


def is_running(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except FileNotFoundError, ProcessLookupError:
        return False


def test_a_file_that_changes_before_every_upload_never_makes_a_snapshot_partial(fleet, agent_system):
    for day in range(13):
        files = agent_system.write_files({"image": make_random_bytes(3000, day)}).read_files()
        snapshot_id = run_tick(agent_system, FILES).sets[0].snapshot.id
        agent_system.write_files({"image": make_random_bytes(3000, 100 + day)})
        fleet.dedup()
        assert run_tick(agent_system, FILES).exit_code == 0
        fleet.finalize()
        assert agent_system.restore_and_read(snapshot_id) == files
        fleet.runtime.sleep(DAY)


@pytest.mark.parametrize("uploader", ["tick", "upload"])
def test_the_tick_that_learns_of_a_changed_file_stages_it_in_a_new_snapshot(
    fleet, agent_system, monkeypatch, uploader
):
    monkeypatch.setattr(staging, "MAX_AGE_NS", -(10**9))
    config = FILES + '[sets.other]\npaths = "other"\n'
    (agent_system.source.parent / "other").write_bytes(b"constant")
    run_tick(agent_system.write_files({"image": make_random_bytes(3000)}), config)
    files = agent_system.write_files({"image": make_random_bytes(3000, 1)}).read_files()
    fleet.dedup()
    if uploader == "upload":
        agent_system.upload()
        fleet.dedup()
    tick_result = run_tick(agent_system, config)
    assert get_actions(tick_result) == ["submitted", "not due"]
    agent_system.write_files({"image": make_random_bytes(3000, 2)})
    fleet.dedup()
    assert get_actions(run_tick(agent_system, config)) == ["not due", "not due"]
    fleet.finalize()
    assert agent_system.restore_and_read(tick_result.sets[0].snapshot.id) == files
    assert run_tick(agent_system, config).exit_code == 0


@pytest.mark.parametrize(
    ("invalid_set", "exit_code", "cause"),
    [
        ('paths = "source"\nkeep = "2020-01-01"', 2, "in the past"),
        ('paths = "source"\nkeep = "6m"', 2, "minutes or months"),
        ('paths = "source"\nexclude_files = "absent"', 2, "cannot read"),
        ('paths = [""]', 2, "empty"),
        ('command = ["true"]\ncommand_timeout = "0"', 2, "must be positive"),
        ('command = ["sleep", "600"]\ncommand_timeout = "0.3s"', 1, "no output for 0.3s"),
    ],
)
def test_an_invalid_or_blocked_set_fails_alone(disk_system, invalid_set, exit_code, cause):
    path = write_config(disk_system.write_files({"file": b"content"}), f"[sets.bad]\n{invalid_set}\n{FILES}")
    result = run_coldfold(
        "tick", "-c", path, repository=disk_system.fleet.location, expected_exit_code=exit_code
    )
    assert result.stderr.startswith("coldfold: bad: ")
    assert cause in result.stderr
    assert [snapshot.manifest.series for snapshot in disk_system.fleet.list_snapshots()] == ["files"]


@pytest.mark.parametrize("redirection", ["", "exec >&-;"])
def test_the_command_timeout_ends_the_process_group(disk_system, tmp_path, redirection):
    script = f"echo data; {redirection} (trap '' TERM; exec sleep 600) & echo $! > {tmp_path}/pid; wait"
    arguments = ("--command-timeout", "2s", "--stdin-from-command", "--", "sh", "-c", script)
    result = run_coldfold("submit", *arguments, repository=disk_system.fleet.location, expected_exit_code=1)
    assert "no output for 2s" in result.stderr
    assert not is_running(int((tmp_path / "pid").read_text()))
    assert not disk_system.fleet.list_snapshots()


def test_an_interactive_command_has_the_terminal_and_is_ended_with_its_children(disk_system, tmp_path):
    script = f"cd {tmp_path}; head -n 1 /dev/tty > answer; sleep 600 & echo $! > pid; wait"
    arguments = ["submit", "--command-timeout", "2s", "--stdin-from-command", "--", "sh", "-c", script]
    # Without a hangup at the end of the session, only the timeout can end the child.
    prefix = ["setsid", "--ctty", "--wait", "env", "--ignore-signal=HUP"]
    controller, terminal = os.openpty()
    with open(controller, "wb", buffering=0) as keyboard, open(terminal, "rb") as stdin:
        keyboard.write(b"typed\n")
        run_coldfold(
            *arguments,
            repository=disk_system.fleet.location,
            prefix=prefix,
            stdin=stdin,
            expected_exit_code=1,
        )
    assert (tmp_path / "answer").read_text() == "typed\n"
    assert not is_running(int((tmp_path / "pid").read_text()))


def test_a_command_that_keeps_writing_may_outlast_the_timeout(disk_system):
    script = "for n in $(seq 15); do echo $n; sleep 0.2; done"
    arguments = ("--command-timeout", "2s", "--stdin-from-command", "--", "sh", "-c", script)
    run_coldfold("backup", *arguments, repository=disk_system.fleet.location)
    assert (
        run_coldfold("cat", "latest", "/stdin", repository=disk_system.fleet.location).stdout.split()[-1]
        == "15"
    )


@pytest.mark.parametrize("settings", ["", "run_jobs = true\n"])
def test_an_incomplete_snapshot_leaves_its_period_open_for_three_tries(fleet, agent_system, settings):
    run_tick(agent_system.write_files({"file": make_random_bytes(3000)}), "run_jobs = true\n" + FILES)
    fleet.runtime.sleep(DAY)
    agent_system.write_files({"file": None})
    for expected_action in ("submitted", "submitted", "submitted", "not due"):
        tick_result = run_tick(agent_system, settings + FILES)
        assert (get_actions(tick_result), tick_result.exit_code) == ([expected_action], 3)
        assert "is incomplete" in agent_system.warnings[-1]
    fleet.runtime.sleep(DAY)
    assert run_tick(agent_system, settings + FILES).exit_code == 3
    agent_system.write_files({"file": make_random_bytes(3000)})
    for expected_action in ("submitted", "not due"):
        tick_result = run_tick(agent_system, settings + FILES)
        assert (get_actions(tick_result), tick_result.exit_code) == ([expected_action], 0)


def test_accept_shrink_makes_a_shrunken_set_complete(fleet, agent_system):
    config = "run_jobs = true\n" + FILES + "accept_shrink = true\n"
    run_tick(agent_system.write_files({"file": make_random_bytes(3000)}), config)
    fleet.runtime.sleep(DAY)
    assert run_tick(agent_system.write_files({"file": None}), config).exit_code == 0
    assert [is_complete(snapshot) for snapshot in fleet.list_snapshots()] == [True, True]


def test_a_set_is_due_for_each_agent_of_a_system_name(agent_system, tmp_path):
    agent_system.write_files({"file": b"content"})
    agents = [replace(agent_system.agent, id=name, state_dir=tmp_path / name) for name in ("first", "second")]
    actions = [get_actions(run_tick(agent_system, FILES, agent))[0] for agent in agents * 2]
    assert actions == ["submitted", "submitted", "not due", "not due"]


def test_stalled_jobs_are_reported_and_spools_stay_bounded(fleet, agent_system):
    config = f'[sets.db]\ncommand = ["cat", "{agent_system.source}/dump"]\n'
    exit_codes = []
    for day in range(90):
        exit_codes.append(
            run_tick(agent_system.write_files({"dump": make_random_bytes(3000, day)}), config).exit_code
        )
        fleet.runtime.sleep(DAY)
    assert exit_codes == [0, 0] + [1] * 88
    assert "`coldfold dedup`" in agent_system.warnings[0]
    assert len(list(agent_system.state_dir.rglob("spool"))) == MAX_STALLED_SNAPSHOTS
    fleet.dedup()
    assert get_actions(run_tick(agent_system, config)) == ["submitted"]
    fleet.finalize()
    for day, snapshot in enumerate(fleet.list_snapshots()[:MAX_STALLED_SNAPSHOTS]):
        agent_system.restore(snapshot.id)
        assert make_random_bytes(3000, day) in [
            path.read_bytes() for path in agent_system.source.parent.glob("restored-*/stdin")
        ]


def test_the_wait_for_finalize_is_counted_from_the_upload(fleet, agent_system):
    config = FILES + 'every = "1y"\n'
    run_tick(agent_system.write_files({"file": make_random_bytes(3000)}), config)
    fleet.dedup()
    fleet.runtime.sleep(3 * DAY)
    assert run_tick(agent_system, config).exit_code == 0
    fleet.runtime.sleep(3 * DAY)
    assert run_tick(agent_system, config).exit_code == 1
    assert "`coldfold finalize`" in agent_system.warnings[0]
    fleet.finalize()
    assert run_tick(agent_system, config).exit_code == 0


@contextmanager
def run_writers(database_path, log_path):
    """Transfer between two accounts in `database_path`, and append to `log_path`, until the block ends."""
    stop = threading.Event()

    def write():
        with closing(sqlite3.connect(database_path)) as database:
            while not stop.wait(0.002):
                with database:
                    database.execute("UPDATE accounts SET balance = balance - 1 WHERE id = 0")
                    database.execute("UPDATE accounts SET balance = balance + 1 WHERE id = 1")
                with open(log_path, "a") as log:
                    log.write(f"{time.time()} transfer\n")

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_fleet_with_live_sources_is_complete_after_one_round(tmp_path):
    fleet = Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository")
    db, web_system, vm = systems = [fleet.add_system(name) for name in ("db", "web", "vm")]
    database_path, log_path = db.source / "bank.sqlite", web_system.source / "access.log"
    with closing(sqlite3.connect(database_path)) as database:
        database.executescript(
            "PRAGMA journal_mode = WAL; CREATE TABLE accounts (id, balance);"
            "INSERT INTO accounts VALUES (0, 1000), (1, 0)"
        )
    dump = "import sqlite3, sys; c = sqlite3.connect(sys.argv[1]); c.execute('BEGIN'); print(*c.iterdump())"
    write_config(db, f'[sets.bank]\ncommand = ["{sys.executable}", "-c", "{dump}", "{database_path}"]\n')
    write_config(
        web_system.write_files({"access.log": b"start\n", "access.log.1": make_random_bytes(50_000)}), FILES
    )
    write_config(vm.write_files({"disk.img": make_random_bytes(12 << 20, 1)}), FILES)
    hour = time.gmtime().tm_hour
    for system in systems:
        with open(system.source.parent / "backup.toml", "a") as config:
            # The period must not end during the test.
            config.write(f'at = "{(hour + 12) % 24}:00"\n')

    def tick_all():
        for system in systems:
            variables = {"COLDFOLD_SYSTEM": system.name, "COLDFOLD_STATE_DIR": system.state_dir, "TZ": "UTC"}
            path = system.source.parent / "backup.toml"
            assert not run_coldfold("tick", "-c", path, repository=fleet.location, env=variables).stderr

    with run_writers(database_path, log_path):
        tick_all()
        log_path.replace(web_system.source / "access.log.1")
        with open(vm.source / "disk.img", "r+b") as image:
            image.write(make_random_bytes(6 << 20, 2))
        run_coldfold("dedup", repository=fleet.location)
        tick_all()
        run_coldfold("finalize", repository=fleet.location)

    snapshots = {snapshot.system: snapshot for snapshot in fleet.list_snapshots()}
    assert [is_complete(snapshot) for snapshot in fleet.list_snapshots()] == [True] * 3
    assert vm.restore_and_read(snapshots["vm"].id) == {"disk.img": make_random_bytes(12 << 20, 1)}
    logs = web_system.restore_and_read(snapshots["web"].id)
    assert logs["access.log.1"] == make_random_bytes(50_000)
    assert logs["access.log"].startswith(b"start\n")
    assert web_system.read_files()["access.log.1"].startswith(logs["access.log"])
    script = run_coldfold("cat", snapshots["db"].id, "/stdin", repository=fleet.location).stdout
    with closing(sqlite3.connect(":memory:")) as restored:
        restored.executescript(script)
        balances = [balance for (balance,) in restored.execute("SELECT balance FROM accounts ORDER BY id")]
    assert sum(balances) == 1000
    assert balances[1] > 0

"""Two hosts under one name, two state directories, killed owners and abandoned snapshots."""

import dataclasses
import io
import os
import pwd
import shutil
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from coldfold.workflows.backup import run_backup
from coldfold_agent import state_directory
from coldfold_agent.submit.request import StreamSource
from coldfold_agent.upload.upload import UploadReport, upload_containers
from coldfold_common.errors import ColdfoldError
from coldfold_jobs.retention import forget_snapshots
from coldfold_storage import layout
from coldfold_storage.catalogue import read_catalogue
from coldfold_storage.plans import Receipt
from coldfold_storage.runtime import DAY, MINUTE, Runtime
from coldfold_storage.store.throttled import ThrottledStore
from tests.exit_codes import get_exit_code
from tests.harness import Fleet, make_random_bytes, run_coldfold, run_coldfold_json
from tests.runtimes import ManualRuntime


@pytest.fixture
def directory_fleet(tmp_path):
    return Fleet(tmp_path, location=tmp_path / "repository", runtime=Runtime(), tiny=True)


def make_stream(content):
    return StreamSource("dump", lambda: nullcontext(io.BytesIO(content).read))


def list_spools(system):
    return list(system.state_dir.rglob("spool"))


def get_states(fleet, *snapshot_ids):
    return [fleet.get_snapshot(snapshot_id).state for snapshot_id in snapshot_ids]


def make_options(system, **variables):
    variables = {
        "COLDFOLD_SYSTEM": system.name,
        "COLDFOLD_AGENT_ID": system.agent.id,
        "COLDFOLD_STATE_DIR": system.state_dir,
        **variables,
    }
    return {"repository": system.fleet.location, "env": variables}


def intercept_containers(fleet, monkeypatch, callback):
    """Call `callback` with the size of each container before it is stored."""
    create = fleet.store.create

    def intercept(key, data, *arguments):
        if key.startswith(layout.DATA):
            callback(len(data))
        create(key, data, *arguments)

    monkeypatch.setattr(fleet.store, "create", intercept)


def test_two_agents_with_one_name_are_both_backed_up(directory_fleet):
    fleet = directory_fleet
    hosts = [fleet.add_system("host", agent_id=agent_id) for agent_id in ("first", "second")]
    for seed, agent_system in enumerate(hosts):
        agent_system.write_files({"shared": make_random_bytes(9000, 9), "own": make_random_bytes(9000, seed)})
        (agent_system.source.parent / "backup.toml").write_text('[sets.files]\npaths = ["source"]\n')

    def run_ticks():
        return [run_coldfold("tick", "-c", m.source.parent / "backup.toml", **make_options(m)) for m in hosts]

    run_ticks()
    fleet.dedup()
    first_result, second_result = run_ticks()
    fleet.finalize()
    assert "used by this agent (first) and by second" in first_result.stderr
    assert "used by this agent (second) and by first" in second_result.stderr
    for agent_system, snapshot in zip(hosts, fleet.list_snapshots(), strict=True):
        assert (snapshot.manifest.agent, snapshot.state) == (agent_system.agent.id, "ready")
        assert agent_system.restore_and_read(snapshot.id) == agent_system.read_files()


def test_agent_ignores_plans_and_state_of_another_agent(fleet):
    owner = fleet.add_system("host", agent_id="first").write_files({"file": make_random_bytes(9000)})
    other = dataclasses.replace(owner.agent, id="second")
    snapshot_id = owner.submit(stage=True)
    fleet.dedup()
    assert upload_containers(other) == UploadReport()
    assert not list(fleet.store.list(layout.RECEIPTS))
    owner.upload()
    fleet.finalize()
    upload_containers(other)
    assert list_spools(owner)
    assert owner.restore_and_read(snapshot_id) == owner.read_files()


def test_any_agent_uploads_a_snapshot_without_an_agent_id(fleet, agent_system):
    snapshot_id = agent_system.write_files({"file": make_random_bytes(9000)}).submit()
    fleet.dedup()
    fleet.add_system("nas", agent_id="upgraded").upload()
    fleet.finalize()
    assert agent_system.restore_and_read(snapshot_id) == agent_system.read_files()


def test_shell_cron_and_systemd_share_the_state_directory(tmp_path, monkeypatch):
    def locate(user_id, **variables):
        monkeypatch.setattr(os, "geteuid", lambda: user_id)
        monkeypatch.setattr(os, "environ", {"HOME": "/home/alice", **variables})
        return [str(path) for path in state_directory.locate_state_directories()]

    system_directory = str(tmp_path / "coldfold")
    monkeypatch.setattr(state_directory, "SYSTEM_STATE_DIRECTORY", tmp_path / "coldfold")
    expected = [system_directory, f"{pwd.getpwuid(0).pw_dir}/.local/state/coldfold"]
    assert locate(0)[:2] == locate(0, COLDFOLD_STATE_DIR=system_directory)[:2] == expected
    assert locate(1000) == ["/home/alice/.local/state/coldfold"]
    assert locate(1000, XDG_STATE_HOME="/xdg") == [*locate(1000), "/xdg/coldfold"]
    assert locate(0, COLDFOLD_STATE_DIR="/custom") == ["/custom"]


def test_spool_in_a_fallback_directory_is_uploaded_and_then_deleted(fleet, agent_system, tmp_path):
    snapshot_id = agent_system.submit(stream=make_stream(make_random_bytes(9000)))
    agent = dataclasses.replace(
        agent_system.agent, state_dir=tmp_path / "new", fallback_state_dirs=(agent_system.state_dir,)
    )
    fleet.dedup()
    assert get_exit_code(upload_containers(agent)) == 0
    fleet.finalize()
    upload_containers(agent)
    assert (get_states(fleet, snapshot_id), list_spools(agent_system)) == (["ready"], [])


def test_tick_without_the_spool_leaves_the_plan_open_and_backs_up_again(directory_fleet, tmp_path):
    fleet, system = directory_fleet, directory_fleet.add_system("db", agent_id="only")
    config_path = tmp_path / "backup.toml"
    config_path.write_text('[sets.db]\ncommand = ["head", "-c9000", "/dev/urandom"]\nfilename = "dump"\n')
    shell, timer = make_options(system), make_options(system, COLDFOLD_STATE_DIR=tmp_path / "timer")
    run_coldfold("tick", "-c", config_path, "--now", "db", **shell)
    fleet.dedup()
    result = run_coldfold("tick", "-c", config_path, expected_exit_code=3, **timer)
    fleet.dedup()
    first, second = (snapshot.id for snapshot in fleet.list_snapshots())
    assert f"snapshot {first} needs its spool" in result.stderr
    run_coldfold("tick", "-c", config_path, expected_exit_code=3, **timer)
    fleet.finalize()
    assert [snapshot.state for snapshot in fleet.list_snapshots()] == ["uploading", "ready"]
    run_coldfold("upload", **shell)
    fleet.finalize()
    assert get_states(fleet, first, second) == ["ready", "ready"]


@pytest.mark.parametrize("options", [{"stage": True}, {"stage_recent": True}])
def test_lost_spool_does_not_block_the_next_snapshot(fleet, agent_system, options):
    first = agent_system.write_files(
        {"intact": make_random_bytes(30_000), "log": make_random_bytes(3000, 1)}
    ).submit(**options)
    fleet.dedup()
    shutil.rmtree(agent_system.state_dir)
    uploaded = agent_system.write_files({"log": make_random_bytes(3000, 2)}).upload()
    assert (uploaded.containers > 3, uploaded.invalid_slot_count, uploaded.deferred_snapshots) == (
        True,
        0,
        [first],
    )
    second = agent_system.submit()
    for _ in range(2):
        fleet.dedup()
        agent_system.upload()
    fleet.finalize()
    assert get_states(fleet, first, second) == ["uploading", "ready"]
    assert agent_system.restore_and_read(second) == agent_system.read_files()

    fleet.runtime.sleep(DAY)
    assert agent_system.upload().invalid_slot_count
    fleet.dedup()
    assert get_states(fleet, first) == ["partial"]


@pytest.mark.parametrize("killed_name", ["other", "host"])
def test_backup_uploads_the_blocks_of_a_killed_owner(directory_fleet, killed_name):
    fleet, files = directory_fleet, {"file": make_random_bytes(20_000)}
    killed = fleet.add_system(killed_name, agent_id="killed").write_files(files).submit()
    fleet.dedup()
    system = fleet.add_system("host", agent_id="alive").write_files(files)
    result = run_coldfold_json("backup", system.source, "--patience", "1s", **make_options(system))
    assert get_states(fleet, result["id"], killed) == ["ready", "ready"]
    assert system.restore_and_read(result["id"]) == files


def test_slow_upload_sends_heartbeats_and_keeps_its_blocks(fleet, agent_system, monkeypatch):
    waiter = fleet.add_system("web").write_files({"file": make_random_bytes(9000)}).submit()
    agent_system.write_files({"file": make_random_bytes(9000)}).submit()
    fleet.dedup()
    timers = []
    monkeypatch.setattr(
        fleet.runtime, "run_periodically", lambda action, _: timers.append(action) or timers.pop
    )

    def transfer_slowly(_):
        for _ in range(4):
            fleet.runtime.sleep(20 * MINUTE)
            for action in list(timers):
                action()
            assert not fleet.finalize().problems

    intercept_containers(fleet, monkeypatch, transfer_slowly)
    agent_system.upload()
    fleet.finalize()
    assert get_states(fleet, waiter) == ["ready"]


def test_heartbeat_does_not_queue_behind_throttled_containers(fleet):
    runtime, delays = ManualRuntime(), []
    runtime.sleep = delays.append
    store = ThrottledStore(fleet.store, runtime, upload_bytes_per_second=1000)
    store.create("container", bytes(100_000))
    store.create("heartbeat", Receipt([], active_snapshots=["0" * 16] * 2).encode("heartbeat"))
    assert delays == [100]


def abandon_backup(system):
    """Leave a planned snapshot in which small files share containers with large ones."""
    large_files = {f"{index}-large": make_random_bytes(20_000, index) for index in range(5)}
    system.write_files(
        large_files | {f"{index}-small": make_random_bytes(700, 10 + index) for index in range(5)}
    )
    snapshot_id = system.submit(stage=True)
    system.fleet.dedup()
    system.write_files(dict.fromkeys(large_files))
    return snapshot_id


def test_requested_snapshot_is_ready_although_the_abandoned_one_fails(fleet, agent_system, monkeypatch):
    abandoned, sizes = abandon_backup(agent_system), []

    def enforce_quota(size_bytes):
        sizes.append(size_bytes)
        if sum(sizes) > 10_000:
            raise ColdfoldError("quota exceeded")

    intercept_containers(fleet, monkeypatch, enforce_quota)
    result = run_backup(agent_system.agent, agent_system.make_request(accept_shrink=True))
    assert (get_exit_code(result), get_states(fleet, abandoned)) == (0, ["uploading"])
    assert agent_system.restore_and_read(result.snapshot.id) == agent_system.read_files()
    assert "warning: cannot finish an earlier snapshot: quota exceeded" in agent_system.warnings


def test_abandoned_snapshot_is_resumed_only_if_it_fits(directory_fleet, monkeypatch):
    system = directory_fleet.add_system("host", agent_id="only")
    abandoned = abandon_backup(system)
    with monkeypatch.context() as patch:
        patch.setattr(
            "coldfold_agent.upload.assignments.shutil",
            SimpleNamespace(disk_usage=lambda _: SimpleNamespace(free=50_000)),
        )
        assert run_backup(system.agent, system.make_request()).uploaded.stored_bytes < 10_000
    assert f"snapshot {abandoned} needs about 0.1 MiB more" in system.warnings[-1]
    result = run_coldfold("backup", system.source, "--accept-shrink", **make_options(system))
    assert f"to cancel it, run `coldfold forget {abandoned}`" in result.stderr
    assert get_states(directory_fleet, abandoned) == ["ready"]


def test_forget_cancels_the_upload_and_frees_the_spool(directory_fleet):
    system = directory_fleet.add_system("host", agent_id="only")
    abandoned = abandon_backup(system)
    run_coldfold("forget", abandoned, **make_options(system))
    result = run_coldfold_json("backup", system.source, **make_options(system))
    assert result["uploaded"]["stored_bytes"] < 10_000
    assert system.restore_and_read(result["id"]) == system.read_files()
    assert not list_spools(system)
    assert not read_catalogue(directory_fleet.repository, "host").plans


def test_forget_stops_a_running_upload(fleet, agent_system, monkeypatch):
    abandoned = abandon_backup(agent_system)

    def forget_during_transfer(_):
        forget_snapshots(fleet.repository, lambda snapshots: [s for s in snapshots if s.id == abandoned])
        fleet.runtime.sleep(MINUTE)

    intercept_containers(fleet, monkeypatch, forget_during_transfer)
    monkeypatch.setattr(fleet.runtime, "count_cores", lambda: 1)
    assert 0 < agent_system.upload().stored_bytes < 30_000

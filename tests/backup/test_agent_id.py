"""The agent id is stable on one host and differs on a clone."""

import re
import shutil
from pathlib import Path

import pytest

from coldfold_agent import host
from coldfold_agent.host import HostIdentifiers
from coldfold_agent.identity import identify_agent
from coldfold_agent.state_directory import create_system_directory
from tests.harness import Fleet, run_coldfold

UUID_PATH = "sys/class/dmi/id/product_uuid"
MAC_ADDRESS = "3c:ec:ef:00:00:01"


def write_value(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{value}\n")


def add_interface(root, name, address, bus="pci0/03", assign_type=0):
    directory = root / "sys/devices" / bus / "net" / name
    write_value(directory / "address", address)
    write_value(directory / "addr_assign_type", assign_type)
    (root / "sys/class/net").mkdir(parents=True, exist_ok=True)
    (root / "sys/class/net" / name).unlink(missing_ok=True)
    (root / "sys/class/net" / name).symlink_to(directory)
    if bus != "virtual":
        (directory / "device").mkdir(exist_ok=True)


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    root = tmp_path / "root"
    write_value(root / "etc/machine-id", "5" * 32)
    write_value(root / UUID_PATH, "4c4c4544-0001")
    add_interface(root, "eno1", MAC_ADDRESS)
    return root


def get_agent_id(system, root, *, keep_state=True):
    if not keep_state:
        shutil.rmtree(system.state_dir)
    with identify_agent(system.agent, HostIdentifiers.detect(root)) as agent:
        create_system_directory(agent)
        return agent.id


@pytest.mark.parametrize("keep_state", [True, False])
def test_id_is_independent_of_user_and_transient_interfaces(agent_system, root, keep_state, monkeypatch):
    expected = get_agent_id(agent_system, root)
    assert re.fullmatch("[0-9a-f]{12}", expected)
    (root / UUID_PATH).unlink()
    add_interface(root, "docker0", "02:42:00:00:00:01", "virtual")
    add_interface(root, "enx0", "00:e0:4c:00:00:01", "pci0/01/usb1")
    add_interface(root, "eno1", "7a:00:00:00:00:09", assign_type=3)
    monkeypatch.setattr(host, "_query_permanent_address", {"eno1": MAC_ADDRESS}.get)
    assert get_agent_id(agent_system, root, keep_state=keep_state) == expected


def test_id_survives_a_network_sandbox_and_a_replaced_adapter(agent_system, root):
    expected = get_agent_id(agent_system, root)
    shutil.rmtree(root / "sys/class/net")
    assert get_agent_id(agent_system, root) == expected
    add_interface(root, "eno2", "3c:ec:ef:00:00:02")
    assert get_agent_id(agent_system, root) == expected


@pytest.mark.parametrize(
    ("uuid", "address"),
    [("4c4c4544-0002", "3c:ec:ef:00:00:02"), ("4c4c4544-0002", MAC_ADDRESS), ("", "3c:ec:ef:00:00:02")],
)
def test_cloned_disk_gets_another_id(agent_system, root, uuid, address):
    original_id = get_agent_id(agent_system, root)
    write_value(root / UUID_PATH, uuid)
    add_interface(root, "eno1", address)
    assert get_agent_id(agent_system, root) == get_agent_id(agent_system, root) != original_id


def test_recreated_container_keeps_its_id(agent_system, root):
    (root / ".dockerenv").touch()
    expected = get_agent_id(agent_system, root)
    write_value(root / "etc/machine-id", "6" * 32)
    add_interface(root, "eno1", "02:42:00:00:00:02")
    assert get_agent_id(agent_system, root, keep_state=False) == expected


def test_corrupt_record_is_replaced(agent_system, root):
    expected = get_agent_id(agent_system, root)
    (record_path,) = agent_system.state_dir.rglob("*.json")
    record_path.write_bytes(b"\xff{")
    assert get_agent_id(agent_system, root) == expected


def test_ioctl_returns_the_permanent_address_that_sysfs_shows():
    assert host._query_permanent_address("absent0") == ""
    for device in Path("/sys/class/net").glob("*/device"):
        if (device.parent / "addr_assign_type").read_text() == "0\n":
            expected = (device.parent / "address").read_text().strip()
            assert host._query_permanent_address(device.parent.name) == expected


def test_command_line_writes_the_id_to_manifests(tmp_path):
    fleet = Fleet(tmp_path, location=tmp_path / "repository")
    source = fleet.add_system("test").write_files({"file": b"content"}).source
    for env in ({}, {"COLDFOLD_STATE_DIR": tmp_path / "new-state"}, {"COLDFOLD_AGENT_ID": "rack-2"}):
        run_coldfold("submit", source, repository=fleet.location, env=env)
    first, second, third = (snapshot.manifest.agent for snapshot in fleet.list_snapshots())
    assert (len(first), second, third) == (12, first, "rack-2")
    result = run_coldfold(
        "submit", source, repository=fleet.location, env={"COLDFOLD_AGENT_ID": "a/b"}, expected_exit_code=2
    )
    assert "COLDFOLD_AGENT_ID is 'a/b'" in result.stderr

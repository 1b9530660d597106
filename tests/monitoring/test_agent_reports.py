"""Agents publish their sets, periods and last errors."""

import errno

import pytest

from coldfold.workflows.status import gather_status
from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_storage import layout
from coldfold_storage.agent_reports import AgentReport, read_agent_reports
from coldfold_storage.store.base import AccessDeniedError
from tests.monitoring.support import list_problems, make_agent_system, publish_sets, run_gc


@pytest.fixture
def agent_system(fleet):
    return make_agent_system(fleet, "nas", "a1")


def list_report_keys(fleet):
    return [info.key for info in fleet.store.list(layout.AGENTS)]


def read_sets(fleet):
    return read_agent_reports(fleet.repository).by_agent["nas", "a1"].sets


def test_an_unchanged_report_costs_two_requests_and_no_write(fleet, agent_system):
    publish_sets(agent_system, home="1d").publish_set_result("home", OSError(errno.EIO, "first"))
    keys, meter = list_report_keys(fleet), fleet.repository.metered.usage
    fleet.runtime.sleep(300)
    reporter = publish_sets(agent_system, home="1d")
    reporter.publish_upload_result(None)
    reporter.publish_set_result("home", OSError(errno.EIO, "second"))
    assert (fleet.repository.metered.usage - meter).requests == 2
    assert list_report_keys(fleet) == keys


@pytest.mark.parametrize(
    "error", [OSError(errno.EACCES, "secret", "/secret"), UsageError("/secret"), ColdfoldError("secret")]
)
def test_an_error_is_published_without_its_message(fleet, agent_system, error):
    reporter = publish_sets(agent_system, "/secret/backup.toml", home="1d")
    reporter.publish_set_result("home", error)
    reporter.publish_upload_result(error)
    [system] = gather_status(fleet.repository).systems
    assert system.series[0].last_error == system.upload_errors["a1"] != ""
    assert not any(b"secret" in bytes(fleet.store.get(key)) for key in list_report_keys(fleet))
    reporter.publish_set_result("home", None)
    assert gather_status(fleet.repository).systems[0].series[0].last_error is None


def test_each_configuration_file_replaces_only_its_own_sets(fleet, agent_system):
    first = publish_sets(agent_system, "first.toml", home="1d", old="1d")
    publish_sets(agent_system, "second.toml", database="1h")
    first.publish_set_result("home", ColdfoldError())
    publish_sets(agent_system, "first.toml", home="1d")
    assert read_sets(fleet).keys() == {"home", "database"}
    assert read_sets(fleet)["home"].error


def test_a_refused_write_is_one_warning(fleet, agent_system, monkeypatch):
    def deny(key, *_):
        raise AccessDeniedError(f"access to {key} is denied")

    monkeypatch.setattr(fleet.store, "create", deny)
    publish_sets(agent_system, home="1d").publish_upload_result(ColdfoldError())
    [warning] = agent_system.warnings
    assert "cannot publish the sets" in warning and "agents/nas/" in warning


@pytest.mark.parametrize("kind", ["damaged", "oversized", "another agent's"])
def test_an_unreadable_report_is_a_problem_until_the_agent_replaces_it(fleet, agent_system, kind):
    agent_system.backup(series="home")
    key = layout.make_agent_report_key("nas", "a1", 1)
    contents = {"damaged": b"garbage", "oversized": bytes(AgentReport.max_bytes + 1)}
    fleet.store.create(key, contents.get(kind) or AgentReport("b2").encode(key))
    assert list_problems(fleet) == ["unreadable_report"]
    publish_sets(agent_system, home="1d")
    assert list_problems(fleet) == []


def test_gc_keeps_only_the_newest_report_of_each_agent(fleet, agent_system):
    publish_sets(make_agent_system(fleet, "nas", "b2"), home="1d")
    for every in ("1d", "2d", "3d"):
        publish_sets(agent_system, home=every)
    fleet.store.create(f"{layout.AGENTS}nas/probe-1", b"probe")
    run_gc(fleet)
    assert list_report_keys(fleet) == [
        layout.make_agent_report_key("nas", "a1", 3),
        layout.make_agent_report_key("nas", "b2", 1),
    ]


def test_a_set_with_an_overlong_name_keeps_its_start_time_and_error(fleet, agent_system):
    name = "x" * 300
    publish_sets(agent_system, **{name: "1d"}).publish_set_result(name, UsageError("too long"))
    keys = list_report_keys(fleet)
    fleet.runtime.sleep(300)
    publish_sets(agent_system, **{name: "1d"})
    assert list_report_keys(fleet) == keys
    assert [entry.error for entry in read_sets(fleet).values()] == ["invalid settings or a missing source"]

"""`status` is ok only if every expected series has a recent, complete, restorable snapshot."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from coldfold.workflows.metrics import collect_status_metrics, format_metrics
from coldfold.workflows.snapshots import to_datetime
from coldfold.workflows.status import gather_status
from coldfold_storage.commits import read_newest_commit
from coldfold_storage.lease import acquire_lease
from coldfold_storage.lifecycle import mark_damaged, mark_failed
from coldfold_storage.runtime import DAY, HOUR, MINUTE
from tests.harness import make_random_bytes
from tests.monitoring.support import (
    change_state,
    drop_all_snapshots,
    list_problems,
    make_agent_system,
    publish_sets,
)


@pytest.fixture
def agent_system(fleet):
    return make_agent_system(fleet, "nas", "a1")


def read_samples(fleet):
    text = format_metrics(collect_status_metrics(gather_status(fleet.repository)))
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}
    assert len(values) == len(samples)
    return values


def test_an_empty_repository_is_not_ok(fleet):
    assert list_problems(fleet) == ["empty_repository"]


def test_a_set_is_pending_until_its_first_snapshot_is_ready(fleet, agent_system):
    publish_sets(agent_system, home="1h")
    assert list_problems(fleet) == ["pending"]
    agent_system.submit(series="home")
    fleet.dedup()
    fleet.runtime.sleep(DAY)
    assert list_problems(fleet) == ["pending"]
    fleet.runtime.sleep(2 * DAY)
    assert list_problems(fleet) == ["overdue", "pending"]
    agent_system.backup(series="home")
    assert list_problems(fleet) == []


def test_a_set_that_hangs_or_fails_has_never_succeeded(fleet, agent_system):
    publish_sets(agent_system, hanging="1h", failing="1w").publish_set_result("failing", OSError(5, "secret"))
    assert list_problems(fleet) == ["never_succeeded", "pending"]
    fleet.runtime.sleep(5 * HOUR)
    assert list_problems(fleet) == ["never_succeeded", "never_succeeded", "overdue"]


@pytest.mark.parametrize(("every", "limit_seconds"), [("1h", 4 * HOUR), ("1d", 2 * DAY), ("1w", 8 * DAY)])
def test_the_limit_follows_the_published_period(fleet, agent_system, every, limit_seconds):
    publish_sets(agent_system, home=every)
    agent_system.backup(series="home")
    fleet.runtime.sleep(limit_seconds - MINUTE)
    assert list_problems(fleet) == []
    assert list_problems(fleet, "nas/home=1h") == ["overdue"]
    fleet.runtime.sleep(2 * MINUTE)
    assert list_problems(fleet) == ["overdue"]
    assert list_problems(fleet, "never") == []


@pytest.mark.parametrize(
    ("interval_hours", "limit_hours"),
    [
        pytest.param([0.1] * 3, 48, id="manual runs"),
        pytest.param([168], 192, id="weekly"),
        pytest.param([24, 24, 720, 24], 48, id="daily with an outage"),
        pytest.param([72, 24, 24, 24, 24] * 2, 96, id="weekdays"),
        pytest.param([6] * 36, 12, id="every six hours"),
    ],
)
def test_the_limit_follows_the_history_without_a_published_period(
    fleet, agent_system, interval_hours, limit_hours
):
    for hours in (0, *interval_hours):
        fleet.runtime.sleep(hours * HOUR)
        agent_system.backup()
    fleet.runtime.sleep(limit_hours * HOUR - MINUTE)
    assert list_problems(fleet) == []
    fleet.runtime.sleep(2 * MINUTE)
    assert list_problems(fleet) == ["overdue"]


@pytest.mark.parametrize("kind", ["damaged", "failed", "omissions"])
def test_a_bad_newest_snapshot_is_a_problem_until_a_complete_one_follows(fleet, agent_system, kind):
    agent_system.backup(series="home")
    newest = agent_system.submit(series="home") if kind == "failed" else agent_system.backup(series="home")

    def change(state):
        if kind == "omissions":
            state.snapshots[newest].manifest.omission_count = 1
        elif kind == "damaged":
            mark_damaged(state.snapshots[newest], "a container is missing")
        else:
            mark_failed(state.snapshots[newest], "its agent is silent")

    if kind == "failed":
        fleet.store.delete([info.key for info in fleet.store.list(f"listings/nas/{newest}/")])
        fleet.dedup()
    change_state(fleet, change)
    assert list_problems(fleet) == [kind]
    assert read_samples(fleet)["coldfold_series_problem", *sorted(["a1", "home", "nas", kind])] == 1
    agent_system.submit(series="home")
    assert list_problems(fleet) == [kind]
    agent_system.backup(series="home")
    assert list_problems(fleet) == []


def test_a_partial_newest_snapshot_is_a_problem(fleet, agent_system):
    agent_system.backup(series="home")
    agent_system.write_files({"image": make_random_bytes(5000)}).submit(series="home", stage=False)
    fleet.dedup()
    agent_system.write_files({"image": make_random_bytes(5000, seed=1)}).upload()
    fleet.finalize()
    assert list_problems(fleet) == ["partial"]


def test_an_incomplete_snapshot_does_not_count_as_recent(fleet, agent_system):
    publish_sets(agent_system, home="1d")
    agent_system.backup(series="home")
    fleet.runtime.sleep(3 * DAY)
    agent_system.write_files({"file": None}).backup(series="home")
    assert list_problems(fleet) == ["incomplete", "overdue"]


def test_a_series_is_expected_after_every_snapshot_is_gone(fleet, agent_system):
    agent_system.backup(series="home")
    drop_all_snapshots(fleet)
    assert list_problems(fleet, "never") == ["no_snapshots"]


def test_an_implicit_series_is_expected_from_the_second_snapshot_of_its_lifetime(fleet, agent_system):
    agent_system.backup()
    fleet.runtime.sleep(30 * DAY)
    assert list_problems(fleet) == []
    drop_all_snapshots(fleet)
    assert list_problems(fleet) == ["empty_repository"]
    agent_system.backup()
    fleet.runtime.sleep(30 * DAY)
    assert list_problems(fleet) == ["overdue"]


def test_a_single_snapshot_is_not_ok_while_it_uploads_or_is_damaged(fleet, agent_system):
    single = agent_system.submit()
    assert list_problems(fleet) == ["pending"]
    agent_system.backup(series="other")
    assert list_problems(fleet) == []
    change_state(fleet, lambda state: mark_damaged(state.snapshots[single], "a container is missing"))
    assert list_problems(fleet) == ["damaged"]


def test_a_snapshot_dated_in_the_future_is_a_problem(fleet, agent_system):
    agent_system.backup(series="home")
    fleet.runtime.time -= DAY
    assert list_problems(fleet) == ["future"]


def test_a_rule_that_names_nothing_is_a_problem(fleet, agent_system):
    agent_system.backup(series="home")
    assert list_problems(fleet, "NAS=1d", "nas/home=1d") == []
    assert list_problems(fleet, "nsa=1d", "nas/hme=1d") == ["unmatched_rule"] * 2


def test_two_agents_under_one_name_are_reported_and_evaluated_separately(fleet, agent_system):
    clone = make_agent_system(fleet, "nas", "b2")
    for instance in (agent_system, clone):
        publish_sets(instance, home="1d")
        instance.backup(series="home")
    assert list_problems(fleet) == []
    assert read_samples(fleet)["coldfold_active_agents", "nas"] == 2
    fleet.runtime.sleep(3 * DAY)
    agent_system.backup(series="home")
    [system] = gather_status(fleet.repository).systems
    assert [(series.agent, series.overdue) for series in system.series] == [("a1", False), ("b2", True)]
    assert system.active_agents == ["a1"]
    assert read_samples(fleet)["coldfold_overdue", "home", "nas"] == 1


def test_the_lease_is_shown_with_its_owner(fleet):
    assert read_samples(fleet)["coldfold_lease_held",] == 0
    acquired_lease, _ = acquire_lease(fleet.repository, "gc", 0, lambda commit: commit)
    since, owner = fleet.runtime.now(), read_newest_commit(fleet.store).lease_owner
    fleet.runtime.sleep(MINUTE)
    acquired_lease._write_heartbeat()
    lease = gather_status(fleet.repository).lease
    assert (lease.job, lease.host, lease.pid, lease.is_expired) == ("gc", owner.host, owner.pid, False)
    assert (lease.since, lease.last_heartbeat) == (to_datetime(since), to_datetime(since + MINUTE))
    labels = sorted(["gc", owner.host, str(owner.pid)])
    assert read_samples(fleet)["coldfold_lease_start_timestamp_seconds", *labels] == since
    fleet.runtime.sleep(HOUR)
    assert gather_status(fleet.repository).lease.is_expired
    acquired_lease.close()
    assert gather_status(fleet.repository).lease is None

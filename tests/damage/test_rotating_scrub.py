"""The rotating scrub covers every container within its budget, and the backup that runs it heals."""

import time

import pytest

from coldfold.workflows.verification import scrub_if_due
from coldfold_jobs.check.selection import ScrubBudget
from coldfold_placement.charges import estimate_read_cost
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.runtime import DAY, HOUR
from tests.damage.fleets import DamageableFleet, make_noise
from tests.harness import Fleet, run_coldfold, run_coldfold_json
from tests.runtimes import ManualRuntime

UNLIMITED = ScrubBudget(1e6, 1 << 40)


@pytest.fixture
def fleet(tmp_path):
    fleet = DamageableFleet(tmp_path, policy=make_policy("aws", container_bytes=4096))
    fleet.backup("nas", {"file": make_noise(1, 200_000)})
    return fleet


def record_reads(fleet, function, *arguments, **options):
    """Return the keys of the containers that `function` reads."""
    requests = []
    fleet.repository.metered.observer = requests.append
    function(*arguments, **options)
    fleet.repository.metered.observer = None
    return [r.key for r in requests if r.operation == "get" and r.key.startswith(layout.DATA)]


def run_scrub(fleet, after_seconds, budget=UNLIMITED, **options):
    fleet.runtime.sleep(after_seconds)
    return record_reads(fleet, fleet.check, "checksums", budget=budget, **options)


def test_pass_reads_each_container_once_despite_missed_runs_and_growth(fleet):
    expected_keys, read_keys = fleet.list_keys(layout.DATA), []
    budget = ScrubBudget(1e6, max_bytes_per_run=30_000)
    for index, days in enumerate([1, 9, 100, 2, 35, 7, 7, 7, 7, 7, 7]):
        keys = run_scrub(fleet, days * DAY, budget)
        assert 0 < sum(fleet.store.head(key).size_bytes for key in keys) <= budget.max_bytes_per_run
        read_keys += sorted(keys)
        fleet.backup("nas", {f"new{index}": make_noise(index + 2, 40_000)})
    assert read_keys[: len(expected_keys) + 1] == [*expected_keys, expected_keys[0]]


@pytest.mark.parametrize("budget_usd", [2e-5, 2e-6])
def test_cost_with_egress_stays_within_the_budget(fleet, budget_usd):
    policy, cost_usd = fleet.repository.config.policy, 0.0
    for _ in range(30):
        for key in run_scrub(fleet, DAY, ScrubBudget(budget_usd, 1 << 40)):
            data, storage_class, _ = fleet.store.objects[key]
            tier = policy.get_tier(storage_class) if storage_class else 0
            cost_usd += estimate_read_cost(policy, tier, 1, len(data), egress=True)
    assert budget_usd / 4 < cost_usd <= budget_usd


def test_interrupted_run_spends_its_budget_and_skips_nothing(fleet):
    first_key = fleet.list_keys(layout.DATA)[0]

    def interrupt(request):
        if request.key == first_key:
            raise KeyboardInterrupt

    fleet.runtime.sleep(DAY)
    fleet.repository.metered.observer = interrupt
    with pytest.raises(KeyboardInterrupt):
        fleet.check("checksums", budget=UNLIMITED)
    assert run_scrub(fleet, 0) == []
    assert first_key in run_scrub(fleet, DAY)


@pytest.mark.parametrize("option", ["dry_run", "read_only"])
def test_read_only_run_writes_nothing(fleet, option):
    objects_before = dict(fleet.store.objects)
    assert bool(run_scrub(fleet, DAY, **{option: True})) == (option == "read_only")
    assert fleet.store.objects == objects_before


def test_backup_scrubs_once_a_day(fleet):
    agent = fleet.add_system("nas").agent
    has_read = []
    for _ in range(8):
        has_read.append(bool(record_reads(fleet, scrub_if_due, agent, 1.0)))
        fleet.runtime.sleep(8 * HOUR)
    assert has_read == [False, False, False, True, False, False, True, False]


@pytest.fixture
def corrupt_fleet(tmp_path):
    """A directory repository whose only container was written two days ago, and has one flipped bit."""
    fleet = Fleet(
        tmp_path, runtime=ManualRuntime(time=time.time() - 2 * DAY), location=tmp_path / "repository"
    )
    fleet.add_system("test").write_files({"file": make_noise(1, 100_000)}).backup()
    (path,) = (path for path in (tmp_path / "repository/data").rglob("*") if path.is_file())
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    return fleet


@pytest.mark.parametrize("command", ["backup", "tick"])
@pytest.mark.parametrize("is_enabled", [True, False])
def test_default_command_finds_and_heals_a_flipped_bit(corrupt_fleet, tmp_path, command, is_enabled):
    location, source = corrupt_fleet.location, tmp_path / "test/source"
    if command == "backup":
        result = run_coldfold(
            "backup", source, *([] if is_enabled else ["--verify-budget=0"]), repository=location
        )
    else:
        switch = "" if is_enabled else "verify_budget = 0"
        (tmp_path / "sets.toml").write_text(f'run_jobs = true\n{switch}\n[sets.all]\npaths = "{source}"\n')
        result = run_coldfold("tick", "--config", tmp_path / "sets.toml", repository=location)
    assert ("do not match their checksums" in result.stderr) == is_enabled
    assert [snapshot["state"] for snapshot in run_coldfold_json("snapshots", repository=location)] == [
        "ready"
    ] * 2
    run_coldfold("check", "--read-data", repository=location, expected_exit_code=0 if is_enabled else 6)


def test_check_with_a_budget_finds_a_flipped_bit(corrupt_fleet):
    report = run_coldfold_json(
        "check", "--verify-budget=10", repository=corrupt_fleet.location, expected_exit_code=6
    )
    assert report["recorded"] and report["pass_days"] == 30


@pytest.mark.parametrize(
    "options",
    ["--verify-budget=-1", "--verify-budget=nan", "--verify-limit=0", "--verify-budget=1 --checksums"],
)
def test_check_rejects_invalid_budget_options(options, tmp_path):
    assert (
        "--verify-"
        in run_coldfold("check", *options.split(), repository=tmp_path, expected_exit_code=2).stderr
    )

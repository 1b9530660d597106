"""The simulation can fail. Seeds are tried in order, since any change to the product reshuffles them."""

import re
from contextlib import nullcontext

import pytest

from tests.simulation import bugs
from tests.simulation.model import InvariantViolation
from tests.simulation.scenario import Scenario

MAX_SEEDS = 600
FREQUENT_STALLS = ("stall", "stall")


def run_with_bug(seed, bug, required_faults):
    """Return the violation and the trace. Only `required_faults` are enabled, so few seeds are needed."""
    scenario = Scenario(seed, faults=(), required_faults=required_faults)
    try:
        with bug():
            scenario.run()
    except InvariantViolation as error:
        return str(error), scenario.simulation.trace
    return "", None


def find_detecting_seed(bug, required_faults, symptom):
    for seed in range(MAX_SEEDS):
        failure = run_with_bug(seed, bug, required_faults)
        if re.search(symptom, failure[0]):
            return seed, failure
    pytest.fail(f"no seed below {MAX_SEEDS} fails with {symptom!r}")


@pytest.mark.parametrize(
    ("bug", "required_faults", "symptom"),
    [
        (bugs.disable_fencing, FREQUENT_STALLS, "lost snapshot|was ready, and is|no longer restores"),
        (bugs.skip_marking_unfinished_snapshots, ("waived grace",), "no longer restores|slots/.* is missing"),
        (bugs.skip_upload_fingerprint_check, ("source change",), "content has fingerprint .*, expected"),
        (bugs.accept_late_receipts, ("late receipt",), "is confirmed after it was abandoned"),
        (bugs.sweep_newer_runs, FREQUENT_STALLS, "the newest commit needs|no longer restores"),
        (bugs.expire_last_copies, (), "was the last backup"),
        (bugs.skip_baseline_comparison, ("missing mount",), "was the last backup"),
        (bugs.skip_baseline_comparison, ("unreadable file",), "was the last backup"),
        (bugs.merge_all_series, ("second source",), "was the last backup"),
        (bugs.ignore_newest_snapshot_in_status, ("missing mount", "unreadable file"), "status is ok, but"),
        (bugs.disable_deadlines, ("offline agent",), "waits too long|waits for a stalled owner"),
        (bugs.disable_index_lookups, (), "uploaded twice"),
        (
            bugs.return_invalid_index_entries,
            ("source change", "waived grace"),
            "slots/.* is missing|no longer restores",
        ),
        (bugs.mark_ready_before_confirmation, (), "is ready, but lacks blocks"),
        (bugs.disable_upload_resume, ("late receipt",), "is uploaded again"),
        (bugs.retain_orphans, ("late receipt",), "is garbage, but is not deleted"),
    ],
)
def test_a_planted_bug_is_detected_and_its_seed_replays(bug, required_faults, symptom):
    seed, failure = find_detecting_seed(bug, required_faults, symptom)
    assert run_with_bug(seed, bug, required_faults) == failure
    assert run_with_bug(seed, nullcontext, required_faults) == ("", None)


def test_a_disabled_grace_period_is_detected_where_the_grace_period_alone_suffices():
    seed, _ = find_detecting_seed(bugs.disable_grace_period, (), "the restore of .* omits")
    assert run_with_bug(seed, bugs.disable_recipe_reload, ()) == ("", None)

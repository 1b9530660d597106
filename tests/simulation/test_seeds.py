import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.model import InvariantViolation
from tests.simulation.scenario import ALL_FAULTS, Scenario

SEED_COUNT = 200
OUTCOMES = (
    *(
        "ready",
        "partial",
        "failed",
        "damaged",
        "recovered",
        "dropped",
        "fenced",
        "clock refused",
        "hotter copy",
    ),
    *("containers_abandoned", "containers_rewritten", "containers_deleted", "abandoned_submits"),
    *("recipe replaced during restore", "incomplete", "expired undoably", "status ok", "status alarm"),
)


def test_every_invariant_holds_and_every_fault_and_outcome_occurs(caplog):
    events = set()
    for seed in range(SEED_COUNT):
        caplog.clear()
        try:
            events.update(+Scenario(seed).run().event_counts)
        except InvariantViolation as error:
            pytest.fail(f"{error}\nReplay it: python -m tests.simulation --first {seed} --trace")
    assert {*ALL_FAULTS, *OUTCOMES} - events == set()


def test_seeds_replay_exactly_in_another_process():
    def get_traces(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--count", "5", "--trace"]
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        process = subprocess.run(
            command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, check=True
        )
        return process.stdout.splitlines()[:-2]

    first = get_traces("1")
    assert len(first) > 2000
    assert first == get_traces("2")

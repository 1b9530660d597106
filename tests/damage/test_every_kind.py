"""Each kind of object is corrupted, truncated, deleted and swapped. A restore never returns wrong bytes."""

import os
import random
from collections import defaultdict
from contextlib import suppress

import pytest

from coldfold_common.errors import ColdfoldError, DamageError
from coldfold_storage import layout
from tests.damage.fleets import build_fleet_with_every_kind, get_key_kind

REPAIRED, HEALED, LOST, HARMLESS = "repaired", "healed by a backup", "costs its snapshot", "never read"
KINDS = {
    "config": REPAIRED,
    "configs/N": REPAIRED,
    "keys/N/N": REPAIRED,
    "commits/N/N/N": REPAIRED,
    "submits/SYSTEM/N": LOST,
    "recipes/SYSTEM/N/N": LOST,
    "listings/SYSTEM/N/N": LOST,
    "receipts/SYSTEM/N": REPAIRED,
    "agents/SYSTEM/N/N": REPAIRED,
    "data/SYSTEM/N/N": HEALED,
    "data/_gc/N/N": HEALED,
    "slots/N/N": REPAIRED,
    **{
        f"runs/N/{name}-N": REPAIRED
        for name in ("root", "ledger", "catalogue", "plan", "condemned", "recipe")
    },
    "runs/N/recipe-N-copy": REPAIRED,
    **{
        f"tables/{table}/{name}": REPAIRED
        for table in ("index", "containers", "snapshots")
        for name in ("N-N.parquet", "_delta_log/N.json", "_delta_log/N.checkpoint.parquet")
    },
    "reports/N": HARMLESS,
    "heartbeats/N/N": HARMLESS,
    "probes/SYSTEM/N": HARMLESS,
}
UNDETECTED_DELETIONS = {
    ("submits/SYSTEM/N", "deletion"),
    ("receipts/SYSTEM/N", "deletion"),
    ("agents/SYSTEM/N/N", "deletion"),
}
"""No commit references these yet. The agent finds its snapshot unfinished or missing, or publishes again."""


def swap_objects(fleet, key, other):
    first, second = fleet.store.get(key), fleet.store.get(other)
    fleet.overwrite(key, second)
    fleet.overwrite(other, first)


MUTATIONS = {
    "flip": lambda fleet, key, _: (
        fleet.flip_bit(key) if fleet.store.get(key) else fleet.overwrite(key, b"\x10")
    ),
    "truncation": lambda fleet, key, _: fleet.overwrite(
        key, (data := fleet.store.get(key))[: len(data) // 2]
    ),
    "deletion": lambda fleet, key, _: fleet.remove_objects(key),
    "swap": swap_objects,
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_fleet_with_every_kind(tmp_path_factory.mktemp("every_kind"))


def group_keys_by_kind(fleet):
    """Group the keys by kind, with those that the newest state references last."""
    state, by_kind = fleet.read_state(), defaultdict(list)
    scheduled_keys = {key for entry in state.pending_deletions for key in entry.read_keys(fleet.store)}
    referenced_keys = set(state.iter_referenced_keys())

    def get_priority(key):
        is_finished = any(
            candidate.is_terminal and (candidate.id in key or f"/{candidate.system}/" in key)
            for candidate in state.snapshots.values()
        )
        return (
            key not in scheduled_keys,
            key in referenced_keys,
            is_finished,
            layout.parse_commit_number(key) or 0,
            key,
        )

    for key in sorted(fleet.list_keys(""), key=get_priority):
        by_kind[get_key_kind(key)].append(key)
    return by_kind


def choose_swap_partner(fleet, key):
    """Return another key of the same kind, unless that is the only replica to repair from."""
    same_kind_keys = [
        candidate
        for candidate in group_keys_by_kind(fleet)[get_key_kind(key)]
        if fleet.store.get(candidate) != fleet.store.get(key)
    ]
    if same_kind_keys and not key.startswith(layout.KEYS):
        return same_kind_keys[-1]
    return next(candidate for candidate in fleet.list_keys(layout.PROBES, layout.REPORTS) if candidate != key)


def test_kinds_cover_every_object_of_a_repository(template):
    assert group_keys_by_kind(template).keys() == KINDS.keys()
    prefixes = {value for name, value in vars(layout).items() if name.isupper() and str(value).endswith("/")}
    assert all(template.list_keys(prefix) for prefix in prefixes)


@pytest.mark.parametrize("mutation", MUTATIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_damage_to_one_object_is_reported_and_repaired(template, kind, mutation):
    fleet = template.copy()
    MUTATIONS[mutation](fleet, key := group_keys_by_kind(fleet)[kind][-1], choose_swap_partner(fleet, key))
    expected_outcome = KINDS[kind]

    fleet.reopen()
    restore_all_ignoring_errors(fleet)
    report = fleet.check("data")
    messages = [line for line in (*report.damage, *report.warnings) if key in line]
    assert bool(messages) == (
        expected_outcome != HARMLESS and (kind, mutation) not in UNDETECTED_DELETIONS
    ), report
    assert report.affected or expected_outcome != HEALED

    fleet.repair()
    fleet.complete_uploads()
    if expected_outcome == HEALED:
        assert "damaged" in fleet.get_states().values()
        fleet.backup("nas")
        fleet.backup("web")
    if expected_outcome == LOST:
        states = fleet.get_states()
        unready_ids = [name for name in fleet.expected if states.get(name) != "ready"]
        assert len(unready_ids) <= (2 if mutation == "swap" else 1)
        fleet.forget(*unready_ids)
    fleet.gc()
    fleet.assert_intact()


def restore_all_ignoring_errors(fleet):
    for name in fleet.expected:
        with suppress(ColdfoldError, StopIteration):
            fleet.restore(name)


@pytest.mark.parametrize("seed", range(int(os.environ.get("DAMAGE_SEEDS", 20))))
def test_damage_to_many_objects_at_once(template, seed):
    """Whatever is left ready restores, and once the objects are back, nothing that was ready is lost."""
    fleet, rng = template.copy(), random.Random(seed)
    ready_ids = [name for name, state in fleet.get_states().items() if state == "ready"]
    keys = [key for key in fleet.list_keys("") if not key.startswith((layout.KEYS, layout.CONFIG))]
    originals = {key: fleet.store.objects[key] for key in rng.sample(keys, rng.randint(2, 30))}
    for key in originals:
        MUTATIONS[rng.choice(["flip", "truncation", "deletion"])](fleet, key, None)

    with suppress(DamageError):
        fleet.check("data")
        fleet.repair()
        fleet.check("data")
        for name, state in fleet.get_states().items():
            assert state != "ready" or fleet.restore(name)[1] == []
        fleet.gc()

    fleet.store.objects.update(originals)
    fleet.repair()
    fleet.gc()
    fleet.complete_uploads()
    states = fleet.get_states()
    assert fleet.check("data").damage == []
    assert all(states[name] == "ready" and fleet.restore(name)[1] == [] for name in ready_ids)

"""Compares a simulated bill with that of the real agent and jobs on a metered store."""

import random
import shutil
from datetime import date, timedelta

import pytest

from coldfold_agent.chunking import Chunker
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_agent.sealing import compute_sealed_size
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_simulator.generator import build_workload
from coldfold_simulator.replay import replay_workload
from coldfold_simulator.scenario import CostScenario, SourceSpec
from coldfold_simulator.schedule import FIRST_DAY
from coldfold_storage.config import ChunkSizes
from coldfold_storage.runtime import DAY
from tests.harness import Fleet
from tests.prices import make_scaled_policy
from tests.runtimes import ManualRuntime
from tests.simulator.provider import ReferenceBiller

DAYS = 183
DAYS_BETWEEN_RESTORES = 4
FILES = 48
# A byte here costs as much as 256 on AWS, so that 64 KiB containers represent 16 MiB ones.
SCALE_FACTOR = 256
SOURCES = (
    SourceSpec(name="archive", file_count=FILES, keep="daily=7,weekly=4,monthly=3", restores_per_year=0.2),
    SourceSpec(name="staging", file_count=FILES, keep="10d", restores_per_year=3),
)


def run_product(directory, policy, trace):
    """Run the backups, write their blocks to `trace`, and return the metered costs."""
    rng, runtime = random.Random(1), ManualRuntime(time=FIRST_DAY)
    fleet = Fleet(directory, runtime=runtime, policy=policy, chunking=ChunkSizes(2048, 4096, 16384))
    biller = ReferenceBiller(policy.prices, runtime)
    fleet.repository.metered.observer = biller.charge_request
    systems = [fleet.add_system(source.name) for source in SOURCES]
    trace_rows = {system.name: {} for system in systems}

    def write_file(system, name, content):
        system.write_files({name: content})
        chunks = Chunker.from_keys(system.agent.keys).chunk_bytes(content)
        trace_rows[system.name][name] = [
            f"{block.fingerprint.hex()},{compute_sealed_size(block.data)}" for block in chunks
        ]

    print("source,date,fingerprint,size", file=trace)
    for day in range(DAYS):
        runtime.time = FIRST_DAY + day * DAY
        for system in systems:
            for index in range(FILES) if day == 0 else [rng.randrange(FILES)]:
                write_file(system, f"{index:02d}", rng.randbytes(rng.randrange(8_000, 120_000)))
        if day % 20 == 10:  # A file in the cold class appears on the frequently restored system.
            name = f"{rng.randrange(FILES):02d}"
            write_file(systems[1], name, (systems[0].source / name).read_bytes())
        for system, source in zip(systems, SOURCES, strict=True):
            system.submit(keep=source.keep, restores_per_year=source.restores_per_year)
            for _, rows in sorted(trace_rows[system.name].items()):
                trace.writelines(f"{system.name},{date(2029, 1, 1) + timedelta(day)},{row}\n" for row in rows)
        fleet.dedup()
        for system in systems:
            system.upload()
        fleet.finalize()
        if day and day % 7 == 0:
            run_batch_gc(fleet.repository, LocalEngine(runtime))
        if day % DAYS_BETWEEN_RESTORES == DAYS_BETWEEN_RESTORES // 2:
            for system in systems:
                restore_random_snapshot(fleet, system, biller, rng)
    runtime.time = FIRST_DAY + DAYS * DAY
    return biller.finish_bill()


def restore_random_snapshot(fleet, system, biller, rng):
    """Run one restore, weighted by the number of restores expected in `DAYS_BETWEEN_RESTORES`."""
    biller.restore_weight = 0
    live = [
        snapshot
        for snapshot in fleet.list_snapshots(system.name)
        if snapshot.manifest.expires > fleet.runtime.now()
    ]
    rates = [snapshot.manifest.restores_per_year for snapshot in live]
    biller.restore_weight = sum(rates) * DAYS_BETWEEN_RESTORES / 365.25
    target = fleet.directory / "restored"
    assert not restore_snapshot(
        system.agent, rng.choices(live, rates)[0], RestoreRequest(target, flush=False)
    ).omitted
    biller.restore_weight = None
    shutil.rmtree(target)


def test_simulated_bill_matches_metered_bill(tmp_path):
    policy, path = make_scaled_policy(SCALE_FACTOR), tmp_path / "trace.csv"
    with path.open("w") as trace:
        metered = run_product(tmp_path, policy, trace)
    simulated = replay_workload(build_workload(CostScenario(trace=str(path), sources=SOURCES)), policy)
    del simulated.items["compute"]
    total = sum(metered.values())
    for item, cost_usd in simulated.items.items():
        print(f"{item:15} metered {metered[item]:.5f} simulated {cost_usd:.5f}")
    print(f"{'total':15} metered {total:.5f} simulated {sum(simulated.items.values()):.5f}")

    assert all(simulated.containers.written.values()) and simulated.containers.rewritten
    assert sum(simulated.items.values()) == pytest.approx(total, rel=0.03)
    without_egress = total - metered["egress"]
    assert sum(simulated.items.values()) - simulated.items["egress"] == pytest.approx(
        without_egress, rel=0.03
    )
    assert simulated.items == pytest.approx(
        {item: metered[item] for item in simulated.items}, rel=0.1, abs=0.005 * without_egress
    )

"""Simulates the agents: submits the workload's recipes, uploads its plans, and verifies the results.

A block is stored as 64 bytes where the paper's has 64 KB. Containers shrink and prices per byte grow by the
same factor, so there are as many containers, and the same decisions, as at full size.
"""

import numpy as np

from benchmarks.batch.workload import Workload, make_fingerprints
from coldfold_jobs.finalize import run_finalize
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS, get_container_id, get_first_address, get_slot_index
from coldfold_storage.arrays import Ints
from coldfold_storage.catalogue import list_snapshots, read_catalogues
from coldfold_storage.config import Config
from coldfold_storage.containers import build_container, read_slot_table
from coldfold_storage.plans import PlannedContainer, Receipt, UploadedContainer, UploadPlan
from coldfold_storage.recipes import ProcessedRecipe, UnprocessedRecipe, sum_size_units
from coldfold_storage.repository import Repository, create_repository, open_repository
from coldfold_storage.runtime import DAY
from coldfold_storage.snapshots import Manifest, OpenPlan, Snapshot, SubmittedPart
from coldfold_storage.timeouts import Timeouts
from tests.prices import make_scaled_policy

SCALE_FACTOR = 1024
STORED_BLOCK_BYTES = 64
SYSTEM_COUNT = 10
RESTORES_PER_YEAR = 12.0
"""Often enough for the hot class, where rewriting pays and BatchGC has the most to do."""


def create_benchmark_repository(directory: str) -> Repository:
    config = Config("benchmark", make_scaled_policy(SCALE_FACTOR), timeouts=Timeouts(undo_seconds=0))
    repository = open_repository(directory, config=config)
    create_repository(repository, lambda _: None)
    return repository


def make_snapshot_id(batch: str, file: int) -> str:
    return f"{batch == 'first':x}{file:015x}"


def submit(repository: Repository, workload: Workload, batch: str) -> None:
    now, size = repository.runtime.now(), repository.config.part_blocks

    def submit_file(indexed_file: tuple[int, Ints]) -> None:
        file, block_ids = indexed_file
        system, name, parts = f"system-{file % SYSTEM_COUNT}", make_snapshot_id(batch, file), []
        for part_index, start in enumerate(range(0, len(block_ids), size)):
            fingerprints = make_fingerprints(block_ids[start : start + size])
            units, key = (
                np.ones(len(fingerprints), np.uint16),
                layout.make_recipe_part_key(system, name, part_index),
            )
            UnprocessedRecipe.from_blocks(fingerprints, units).write(repository.store, key)
            parts.append(SubmittedPart(key, len(units), sum_size_units(units), stored_ratio=1 / 8))
        manifest = Manifest(
            name, system, now, tuple(parts), expires=now + 365 * DAY, restores_per_year=RESTORES_PER_YEAR
        )
        manifest.write(repository.store, layout.make_manifest_key(system, name))

    list(repository.runtime.map(submit_file, enumerate(workload.iter_files(batch)), 4))


def upload(repository: Repository) -> None:
    store, policy = repository.store, repository.config.policy

    def upload_container(system: str, planned: PlannedContainer) -> UploadedContainer:
        blocks = [value * (STORED_BLOCK_BYTES // 32) for value in planned.fingerprints.tolist()]
        table, data = build_container(
            planned.container_id, system, planned.tier, planned.fingerprints, blocks
        )
        store.create(table.container_key, data, policy.get_class_label(planned.tier))
        return UploadedContainer(planned.container_id, bytes(table.encoded))

    def upload_plan(system_and_plan: tuple[str, OpenPlan]) -> None:
        system, plan = system_and_plan
        uploaded_containers = [
            upload_container(system, planned)
            for planned in UploadPlan.read(store, plan.key).iter_containers()
        ]
        Receipt(uploaded_containers).write(
            store, layout.make_receipt_prefix(system) + repository.runtime.generate_name()
        )

    plans = [
        (system, plan)
        for system, catalogue in read_catalogues(repository).items()
        for plan in catalogue.plans
    ]
    list(repository.runtime.map(upload_plan, plans, 8))
    require(not run_finalize(repository).problems, "finalize refused some uploads")


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuntimeError(f"wrong result: {message}")


def _read_addresses(repository: Repository, snapshot: Snapshot) -> Ints:
    return np.concatenate(
        [ProcessedRecipe.read(repository.store, p.key).expand_addresses() for p in snapshot.parts]
    )


def verify_dedup(repository: Repository, workload: Workload, batches: list[str]) -> None:
    """Equal blocks have equal addresses, others have not, and open plans put each block at its address."""
    snapshots = {snapshot.id: snapshot for snapshot in list_snapshots(repository)}
    plans: dict[str, list[OpenPlan]] = {name: [] for name in snapshots}
    for catalogue in read_catalogues(repository).values():
        for plan in catalogue.plans:
            plans[plan.snapshot_id].append(plan)
    address_of = np.full(workload.block_count, MISSING_ADDRESS)
    for batch in batches:
        for file, block_ids in enumerate(workload.iter_files(batch)):
            snapshot = snapshots[make_snapshot_id(batch, file)]
            addresses = _read_addresses(repository, snapshot)
            address_of[block_ids] = np.where(
                address_of[block_ids] == MISSING_ADDRESS, addresses, address_of[block_ids]
            )
            require(
                (addresses != MISSING_ADDRESS).all() and (address_of[block_ids] == addresses).all(),
                "addresses differ",
            )
            for plan in plans[snapshot.id]:
                planned = list(UploadPlan.read(repository.store, plan.key).iter_containers())
                positions = (
                    np.concatenate([container.positions for container in planned])
                    + plan.part_index * repository.config.part_blocks
                )
                slots = [
                    get_first_address(container.container_id) + np.arange(len(container.positions))
                    for container in planned
                ]
                fingerprints = b"".join(container.fingerprints.tobytes() for container in planned)
                require(
                    (addresses[positions] == np.concatenate(slots)).all(), "a plan and its recipe disagree"
                )
                require(
                    fingerprints == make_fingerprints(block_ids[positions]).tobytes(),
                    "a plan has the wrong blocks",
                )
    address_of.sort()
    require(
        ((address_of[1:] != address_of[:-1]) | (address_of[1:] == MISSING_ADDRESS)).all(),
        "two blocks share a slot",
    )


def verify_gc(repository: Repository, workload: Workload) -> None:
    """Every address of the surviving snapshots holds the right fingerprint."""
    snapshots = {snapshot.id: snapshot for snapshot in list_snapshots(repository, forgotten=True)}
    require(len(snapshots) == workload.files // 3, "the wrong snapshots were dropped")
    for file, block_ids in enumerate(workload.iter_files("incremental")):
        addresses = _read_addresses(repository, snapshots[make_snapshot_id("incremental", file)])
        containers, rows = np.unique(get_container_id(addresses), return_inverse=True)
        tables = [
            read_slot_table(repository.store, container).fingerprints for container in containers.tolist()
        ]
        offsets = np.cumsum([0, *map(len, tables)])
        stored = np.concatenate(tables)[offsets[rows] + get_slot_index(addresses)]
        require(
            stored.tobytes() == make_fingerprints(block_ids).tobytes(), "a recipe points at the wrong slot"
        )

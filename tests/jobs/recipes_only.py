"""Drives the jobs with synthetic make_fingerprints, so that no key and no file is needed."""

import numpy as np

from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.finalize import run_finalize
from coldfold_jobs.gc.batch import run_batch_gc
from coldfold_jobs.retention import forget_snapshots
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS, get_container_id, get_slot_index
from coldfold_storage.arrays import FINGERPRINT_DTYPE
from coldfold_storage.catalogue import read_catalogue
from coldfold_storage.commits import read_newest_commit
from coldfold_storage.config import Config
from coldfold_storage.containers import build_container, read_slot_table
from coldfold_storage.plans import Receipt, UploadedContainer, UploadPlan
from coldfold_storage.recipes import ProcessedRecipe, UnprocessedRecipe, sum_size_units, to_size_units
from coldfold_storage.repository import create_repository, open_repository
from coldfold_storage.snapshots import Manifest, SubmittedPart
from coldfold_storage.state import read_state
from coldfold_storage.store.memory import MemoryStore
from tests.runtimes import ManualRuntime

BLOCK_BYTES = 512


def make_fingerprint(block_id, shared_prefixes=False):
    """With `shared_prefixes`, eight neighbours agree in their first 8 bytes, and pairs in their first 31."""
    if not shared_prefixes:
        return np.random.default_rng(block_id).bytes(32)
    return make_fingerprint(block_id // 8)[:8] + make_fingerprint(block_id // 2)[:23] + bytes([block_id % 2])


def make_fingerprints(block_ids):
    return [make_fingerprint(block_id) for block_id in block_ids]


class SyntheticRepository:
    def __init__(self, location=None, policy=None, engine=None, block_bytes=BLOCK_BYTES, **settings):
        self.runtime = ManualRuntime()
        self.policy = policy or make_policy(container_bytes=8 * BLOCK_BYTES)
        self.block_bytes = block_bytes
        config = Config("test", self.policy, **{"part_blocks": 50} | settings)
        self.backend = None if location else MemoryStore(self.runtime)
        self.repository = open_repository(location or "memory", self.runtime, self.backend, config)
        create_repository(self.repository, lambda _: None)
        self.store = self.repository.store
        self.engine = engine or LocalEngine(self.runtime)
        self.uploaded = []

    def submit(self, system, blocks, **manifest_fields):
        self.runtime.sleep(1)
        name, size, parts = self.runtime.generate_name(), self.repository.config.part_blocks, []
        for part_index, start in enumerate(range(0, len(blocks), size)):
            column = np.frombuffer(b"".join(blocks[start : start + size]), FINGERPRINT_DTYPE)
            units, key = (
                to_size_units([self.block_bytes] * len(column)),
                layout.make_recipe_part_key(system, name, part_index),
            )
            UnprocessedRecipe.from_blocks(column, units).write(self.store, key)
            parts.append(SubmittedPart(key, len(column), sum_size_units(units)))
        self.store.create(layout.make_listing_part_key(system, name, 0), b"listing")
        manifest_fields = {"series": "files"} | manifest_fields
        manifest = Manifest(
            name, system, self.runtime.now(), tuple(parts), (len(b"listing"),), **manifest_fields
        )
        manifest.write(self.store, layout.make_manifest_key(system, name))
        return name

    def write_containers(self, system, unavailable=(), max_count=None):
        """Store the planned containers and return their receipt entries, without sending a receipt."""
        uploaded_containers = []
        for plan in read_catalogue(self.repository, system).plans:
            for planned in UploadPlan.read(self.store, plan.key).iter_containers():
                if len(uploaded_containers) == max_count or not any(
                    a <= planned.container_id < b for a, b in plan.pending
                ):
                    continue
                contents = [
                    b"" if bytes(fingerprint_bytes) in unavailable else bytes(fingerprint_bytes)
                    for fingerprint_bytes in planned.fingerprints
                ]
                self.uploaded += filter(None, contents)
                blocks = [fingerprint_bytes * (self.block_bytes // 32) for fingerprint_bytes in contents]
                table, data = build_container(
                    planned.container_id, system, planned.tier, planned.fingerprints, blocks
                )
                if any(blocks):
                    self.store.create(table.container_key, data, self.policy.get_class_label(planned.tier))
                uploaded_containers.append(UploadedContainer(planned.container_id, bytes(table.encoded)))
        return uploaded_containers

    def send_receipt(self, system, uploaded_containers):
        key = layout.make_receipt_prefix(system) + self.runtime.generate_name()
        Receipt(uploaded_containers).write(self.store, key)
        return key

    def upload(self, system, **options):
        return self.send_receipt(system, self.write_containers(system, **options))

    def dedup(self):
        return run_batch_dedup(self.repository, self.engine)

    def finalize(self):
        return run_finalize(self.repository)

    def complete_uploads(self):
        self.dedup()
        for system in self.read_state().catalogues:
            self.upload(system)
        self.finalize()

    def backup(self, system, blocks, **manifest_fields):
        name = self.submit(system, blocks, **manifest_fields)
        self.complete_uploads()
        return name

    def read_state(self):
        return read_state(self.store, read_newest_commit(self.store))

    def get_snapshot_state(self, name):
        return self.read_state().snapshots[name].state

    def read_addresses(self, name):
        parts = self.read_state().snapshots[name].parts
        return [
            a
            for part in parts
            for a in ProcessedRecipe.read(self.store, part.key).expand_addresses().tolist()
        ]

    def read_tiers(self, name):
        return {
            read_slot_table(self.store, c).tier for c in set(map(get_container_id, self.read_addresses(name)))
        }

    def restore_fingerprints(self, name):
        """Return the fingerprint stored at each address of the snapshot, or None for a missing block."""
        addresses = self.read_addresses(name)
        tables = {
            c: read_slot_table(self.store, c)
            for c in {get_container_id(a) for a in addresses if a != MISSING_ADDRESS}
        }
        data = {container: self.store.get(table.container_key) for container, table in tables.items()}

        def read_block(address):
            table, slot = tables[get_container_id(address)], get_slot_index(address)
            stored = bytes(data[table.container_id][table.offsets[slot] : table.offsets[slot + 1]])
            assert table.is_intact(slot, stored)
            assert stored[:32] == bytes(table.fingerprints[slot])
            return stored[:32]

        return [None if address == MISSING_ADDRESS else read_block(address) for address in addresses]

    def truncate_object(self, key):
        """Remove the object's last byte."""
        data = bytes(self.store.get(key))
        self.store.delete([key])
        self.store.create(key, data[:-1])

    def gc(self, grace_seconds=0):
        return run_batch_gc(self.repository, self.engine, grace_seconds=grace_seconds)

    def forget(self, *names):
        forget_snapshots(
            self.repository, lambda snapshots: [snapshot for snapshot in snapshots if snapshot.id in names]
        )

    def list_keys(self, prefix):
        return [info.key for info in self.store.list(prefix)]

    def sum_stored_bytes(self, prefix=""):
        return sum(info.size_bytes for info in self.store.list(prefix))

    def count_stored_slots(self):
        return sum(
            len(read_slot_table(self.store, layout.parse_container_id(key)).sizes)
            for key in self.list_keys(layout.DATA)
        )

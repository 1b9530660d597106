"""Reads snapshots directly from the bucket's objects, and caches what it has decoded."""

import os
from typing import NamedTuple

from coldfold_agent.blocks import open_block
from coldfold_agent.listing.reader import Listing
from coldfold_storage import layout
from coldfold_storage.addresses import MISSING_ADDRESS, get_container_id, get_slot_index
from coldfold_storage.containers import read_slot_table
from coldfold_storage.recipes import ProcessedRecipe


class SnapshotContents(NamedTuple):
    files: dict[str, bytes]
    lost: set[str]
    omitted: frozenset[str]
    addresses: set[int]
    keys: set[str]
    """Every object that a restore needs."""


class SnapshotReader:
    def __init__(self, keys):
        self._keys, self._store = keys, keys.repository.store
        self._entries, self._tables, self._blocks = {}, {}, {}

    def read_contents(self, snapshot, pending):
        """Decrypt `snapshot`. Files with a block that is missing, or in a `pending` container, are `lost`."""
        manifest = snapshot.manifest
        recipes = [ProcessedRecipe.read(self._store, part.key) for part in snapshot.parts]
        addresses = [address for recipe in recipes for address in recipe.expand_addresses().tolist()]
        available = {
            address
            for address in addresses
            if address != MISSING_ADDRESS and get_container_id(address) not in pending
        }
        if snapshot.id not in self._entries:
            listing = Listing(self._keys, manifest)
            omitted = frozenset(
                os.path.basename(omission.path).decode() for omission in listing.iter_omissions()
            )
            self._entries[snapshot.id] = [entry for entry in listing.iter_entries() if entry.is_file], omitted
        (entries, omitted), files, lost = self._entries[snapshot.id], {}, set()
        for entry in entries:
            name = os.path.basename(entry.path).decode()
            file_addresses = addresses[entry.first_block : entry.first_block + entry.block_count]
            if available.issuperset(file_addresses):
                blocks = map(self.read_block, file_addresses)
                files[name] = b"".join(
                    next(blocks) if length > 0 else bytes(-length) for length in entry.lengths
                )
            else:
                lost.add(name)
        keys = {part.key for part in snapshot.parts}
        keys |= {
            layout.make_listing_part_key(snapshot.system, snapshot.id, n)
            for n in range(len(manifest.listing_bytes))
        }
        for container in set(map(get_container_id, available)):
            keys |= {layout.make_slot_table_key(container), self.get_slot_table(container).container_key}
        return SnapshotContents(files, lost, omitted, available, keys)

    def get_slot_table(self, container):
        if container not in self._tables:
            self._tables[container] = read_slot_table(self._store, container)
        return self._tables[container]

    def read_block(self, address):
        if address not in self._blocks:
            table, slot = self.get_slot_table(get_container_id(address)), get_slot_index(address)
            stored = self._store.get(table.container_key, *table.offsets[slot : slot + 2].tolist())
            self._blocks[address] = bytes(open_block(self._keys, bytes(table.fingerprints[slot]), stored))
        return self._blocks[address]

    def invalidate_cache(self, key):
        """An object that is created again need not be the same."""
        if (container := layout.parse_container_id(key)) is not None and self._tables.pop(container, None):
            self._blocks = {a: block for a, block in self._blocks.items() if get_container_id(a) != container}

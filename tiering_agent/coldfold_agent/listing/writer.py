"""Writes a listing as its entries arrive, holding one part at a time."""

import grp
import os
import pwd
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import msgpack

from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.listing.entries import Entry, Omission
from coldfold_agent.listing.pages import (
    INDEX_SIZE,
    MAX_INDEX_BYTES,
    MAX_PAGE_BYTES,
    ListingIndex,
    Page,
    make_index_context,
    make_page_context,
)
from coldfold_agent.sealing import NONCE_BYTES, compress, seal
from coldfold_common.errors import ColdfoldError
from coldfold_storage import layout
from coldfold_storage.envelope import compute_checksum
from coldfold_storage.store.base import Bytes

PAGE_BYTES = 256 << 10
"""Before compression, roughly."""
PART_BYTES = 8 << 20
_ROW_BYTES = 48


class ListingWriter:
    """Seals entries into pages, and stores each full part with `create`. Entries must be in listing order."""

    def __init__(
        self, keys: UnlockedKeys, system: str, snapshot: str, create: Callable[[str, Bytes], None]
    ) -> None:
        self.index = ListingIndex()
        self.checksums: tuple[int, ...] = ()
        self._keys = keys
        self._owner = (system, snapshot)
        self._create = create
        self._entries: list[Entry] = []
        self._omissions: list[Omission] = []
        self._entry_bytes = self._omission_bytes = 0
        self._part = bytearray()
        self._part_sizes: list[int] = []
        self._uids: set[int] = set()
        self._gids: set[int] = set()

    def add(self, entry: Entry, block_count: int) -> None:
        """Append `entry` and set its `first_block`. The caller must not change it afterwards."""
        entry.first_block = self.index.block_count
        self.index.block_count += block_count
        self._entries.append(entry)
        self._entry_bytes += _ROW_BYTES + len(entry.path) + len(entry.target) + 4 * block_count
        if entry.xattrs:
            self._entry_bytes += sum(len(name) + len(value) for name, value in entry.xattrs)
        if self._entry_bytes >= PAGE_BYTES:
            self._flush_entry_page()

    def add_omission(self, omission: Omission) -> None:
        """Append a path that the backup could not save."""
        self._omissions.append(omission)
        self._omission_bytes += _ROW_BYTES + len(omission.path)
        if self._omission_bytes >= PAGE_BYTES:
            self._flush_omission_page()

    def finish(self, sources: Iterable[bytes] = ()) -> tuple[int, ...]:
        """Store the last pages and the index, and return the size of each part."""
        self._flush_entry_page()
        self._flush_omission_page()
        self.index.sources = list(sources)
        self.index.users = _look_up_names(self._uids, lambda uid: pwd.getpwuid(uid).pw_name)
        self.index.groups = _look_up_names(self._gids, lambda gid: grp.getgrgid(gid).gr_name)
        sealed = self._seal(make_index_context(*self._owner), self.index, MAX_INDEX_BYTES)
        self._part += sealed + INDEX_SIZE.pack(len(sealed))
        self._flush_part()
        return tuple(self._part_sizes)

    def _flush_entry_page(self) -> None:
        entries, self._entries, self._entry_bytes = self._entries, [], 0
        if not entries:
            return
        sizes = [entry.size_bytes for entry in entries if not entry.offset and entry.is_file]
        self.index.file_count += len(sizes)
        self.index.size_bytes += sum(sizes)
        self._uids.update([entry.uid for entry in entries])
        self._gids.update([entry.gid for entry in entries])
        first, last = entries[0], entries[-1]
        self.index.pages.append(Page(*self._append_page(entries), first.path, last.path, first.first_block))

    def _flush_omission_page(self) -> None:
        omissions, self._omissions, self._omission_bytes = self._omissions, [], 0
        if omissions:
            self.index.omission_pages.append(Page(*self._append_page(omissions)))

    def _append_page(self, rows: object) -> tuple[int, int, int]:
        if len(self._part) >= PART_BYTES:
            self._flush_part()
        part, start = len(self._part_sizes), len(self._part)
        self._part += self._seal(make_page_context(*self._owner, part, start), rows, MAX_PAGE_BYTES)
        return part, start, len(self._part) - start

    def _seal(self, context: bytes, value: object, max_bytes: int) -> bytes:
        data = msgpack.encode(value)
        if len(data) > max_bytes:
            raise ColdfoldError(
                f"a page of the listing would take {len(data)} bytes; the limit is {max_bytes}"
            )
        epoch = self._keys.get_sealing_epoch()
        nonce = self._keys.repository.runtime.random_bytes(NONCE_BYTES)
        return seal(self._keys.get_epoch(epoch).listing, epoch, context, nonce, data, compress(data))

    def _flush_part(self) -> None:
        part, self._part = self._part, bytearray()
        self._create(layout.make_listing_part_key(*self._owner, len(self._part_sizes)), part)
        self._part_sizes.append(len(part))
        self.checksums += (compute_checksum(part),)


def _look_up_names(ids: set[int], look_up: Callable[[int], str]) -> dict[int, bytes]:
    names = {}
    for owner_id in sorted(ids):
        with suppress(KeyError):
            names[owner_id] = os.fsencode(look_up(owner_id))
    return names

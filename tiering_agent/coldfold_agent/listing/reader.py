"""Reads a listing's index, and then only the pages that are requested."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from msgspec import msgpack

from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.listing.entries import Entry, Omission, make_path_sort_key
from coldfold_agent.listing.pages import (
    INDEX_SIZE,
    MAX_INDEX_BYTES,
    MAX_PAGE_BYTES,
    ListingIndex,
    Page,
    make_index_context,
    make_page_context,
)
from coldfold_agent.sealing import parse_epoch, unseal
from coldfold_common.errors import DamageError
from coldfold_storage import layout
from coldfold_storage.envelope import make_corruption_error
from coldfold_storage.ranged_reads import coalesce_ranges
from coldfold_storage.snapshots import Manifest
from coldfold_storage.store.base import Bytes

_TAIL_BYTES = 256 << 10
"""The size of the first request, which usually covers the index and all of a small listing."""
_RANGE_BYTES = 1 << 20

OnDamage = Callable[[Page, DamageError], None]


class Listing:
    """A snapshot's listing. Thread-safe. The constructor raises DamageError if the index is unreadable."""

    def __init__(self, keys: UnlockedKeys, manifest: Manifest) -> None:
        self._keys = keys
        self._owner = (manifest.system, manifest.id)
        if not manifest.listing_bytes:
            raise DamageError(f"snapshot {manifest.id} has no listing")
        self._last_part, end = len(manifest.listing_bytes) - 1, manifest.listing_bytes[-1]
        self._tail_start = max(end - _TAIL_BYTES, 0)
        key = self._make_key(self._last_part)
        self._tail = keys.repository.store.get(key, self._tail_start, end)
        if len(self._tail) < (expected_bytes := max(end - self._tail_start, INDEX_SIZE.size)):
            raise make_corruption_error(
                key, f"it is truncated: its tail has {len(self._tail)} bytes, expected {expected_bytes}"
            )
        end -= INDEX_SIZE.size
        (index_bytes,) = INDEX_SIZE.unpack(self._tail[-INDEX_SIZE.size :])
        if index_bytes > (max_bytes := min(end, MAX_INDEX_BYTES)):
            raise make_corruption_error(key, f"index size is {index_bytes}, expected at most {max_bytes}")
        sealed = self._get_range(self._last_part, end - index_bytes, end)
        context = make_index_context(*self._owner)
        self.index = self._decode(self._last_part, context, sealed, ListingIndex, MAX_INDEX_BYTES)
        if self.index.block_count != manifest.block_count:
            raise make_corruption_error(
                key, f"listing has {self.index.block_count} blocks, expected {manifest.block_count}"
            )

    def iter_entries(self, path: bytes = b"", on_damage: OnDamage | None = None) -> Iterator[Entry]:
        """Yield the entries of `path` and of its descendants, ordered by `make_path_sort_key`."""
        prefix = path + b"/" if path else b""
        for entries in self.read_pages(self.find_pages_for_path(path), on_damage):
            yield from (entry for entry in entries if entry.path.startswith(prefix) or entry.path == path)

    def iter_omissions(self) -> Iterator[Omission]:
        """Yield the paths that the backup could not read."""
        for page in self.index.omission_pages:
            sealed = self._get_range(page.part, page.start, page.start + page.size_bytes)
            yield from self._decode_page(page, sealed, list[Omission])

    def find_pages_for_path(self, path: bytes) -> range:
        """Return the indexes of the pages that may contain `path` or its descendants."""
        pages, sort_key = self.index.pages, make_path_sort_key(path)
        if not path:
            return range(len(pages))
        return range(
            bisect_left(pages, sort_key, key=lambda page: make_path_sort_key(page.last_path)),
            bisect_left(pages, sort_key + b"\1", key=lambda page: make_path_sort_key(page.first_path)),
        )

    def read_pages(
        self, page_indexes: Iterable[int], on_damage: OnDamage | None = None
    ) -> Iterator[list[Entry]]:
        """Yield the entries of each page. Adjacent pages share a request, and requests run concurrently.

        A damaged page raises DamageError, or is passed to `on_damage` and yields an empty list.
        """
        pages = [self.index.pages[page_index] for page_index in page_indexes]
        rows = [(page.part, page.start, page.size_bytes) for page in pages]
        parts, starts, sizes = np.array(rows, np.int64).reshape(-1, 3).T
        requests = coalesce_ranges(starts, starts + sizes, 0, object_ids=parts, window_bytes=_RANGE_BYTES)
        groups = (pages[request] for request in requests)
        for group, data in self._keys.repository.runtime.map(self._get_pages, groups, workers=4):
            for page in group:
                try:
                    if isinstance(data, DamageError):
                        raise data
                    start = page.start - group[0].start
                    entries = self._decode_page(page, data[start : start + page.size_bytes], list[Entry])
                except DamageError as error:
                    if on_damage is None:
                        raise
                    on_damage(page, error)
                    entries = []
                yield entries

    def _get_pages(self, pages: list[Page]) -> tuple[list[Page], Bytes | DamageError]:
        first, last = pages[0], pages[-1]
        try:
            return pages, self._get_range(first.part, first.start, last.start + last.size_bytes)
        except DamageError as error:
            return pages, error

    def _get_range(self, part: int, start: int, end: int) -> Bytes:
        if part == self._last_part and start >= self._tail_start:
            return self._tail[start - self._tail_start : end - self._tail_start]
        return self._keys.repository.store.get(self._make_key(part), start, end)

    def _make_key(self, part: int) -> str:
        return layout.make_listing_part_key(*self._owner, part)

    def _decode_page[Value](self, page: Page, sealed: Bytes, value_type: type[Value]) -> Value:
        context = make_page_context(*self._owner, page.part, page.start)
        return self._decode(page.part, context, sealed, value_type, MAX_PAGE_BYTES)

    def _decode[Value](
        self, part: int, context: bytes, sealed: Bytes, value_type: type[Value], max_bytes: int
    ) -> Value:
        try:
            secret = self._keys.get_epoch(parse_epoch(sealed)).listing
            return msgpack.decode(unseal(secret, context, sealed, max_bytes), type=value_type)
        except (DamageError, ValueError, RecursionError) as error:
            raise make_corruption_error(self._make_key(part), str(error)) from error

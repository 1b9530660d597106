import numpy as np
import pytest
from msgspec.structs import replace

from coldfold_agent.listing import reader, writer
from coldfold_agent.listing.entries import Entry, Omission, make_path_sort_key
from coldfold_agent.listing.locations import locate_blocks
from coldfold_agent.listing.reader import Listing
from coldfold_agent.listing.writer import ListingWriter
from coldfold_common.errors import DamageError
from coldfold_storage import layout
from coldfold_storage.snapshots import Manifest, SubmittedPart

SNAPSHOT = "0" * 16
DIRECTORIES = [b"a", b"a-b", b"a/x", b"a0", b"\xff"]
PATHS = sorted(
    [*DIRECTORIES, *(b"%s/%d" % (f, n) for f in DIRECTORIES for n in range(60))], key=make_path_sort_key
)


@pytest.fixture
def manifest(keys, store, monkeypatch):
    monkeypatch.setattr(writer, "PAGE_BYTES", 400)
    monkeypatch.setattr(writer, "PART_BYTES", 2000)
    monkeypatch.setattr(reader, "_TAIL_BYTES", 100)
    listing = ListingWriter(keys, "nas", SNAPSHOT, store.create)
    for index, path in enumerate(PATHS):
        blocks = index % 3 if index < 100 or index > 150 else 0
        listing.add(Entry(path, 0o100644, 0, 0, -1, 5, lengths=(7,) * blocks), blocks)
        listing.add_omission(Omission(path, "why"))
    sizes = listing.finish()
    return Manifest(SNAPSHOT, "nas", 0, (SubmittedPart("", listing.index.block_count, 0),), sizes)


def test_entries_are_found_by_path_and_by_block(keys, manifest):
    listing = Listing(keys, manifest)
    assert (
        [entry.path for entry in listing.iter_entries()]
        == [o.path for o in listing.iter_omissions()]
        == PATHS
    )
    for path in [*PATHS, b"absent", b"a/"]:
        below = [item for item in PATHS if item == path or item.startswith(path + b"/")]
        assert [entry.path for entry in listing.iter_entries(path)] == below
    for block in range(manifest.block_count):
        ((entry, _, _),) = locate_blocks(listing, np.array([block]), None)
        assert 0 <= block - entry.first_block < entry.block_count


def test_one_file_takes_three_requests(keys, manifest):
    before = keys.repository.metered.usage
    assert len(list(Listing(keys, manifest).iter_entries(b"a/x/30"))) == 1
    assert (keys.repository.metered.usage - before).requests == 3


@pytest.mark.parametrize("other", [{"id": "1" * 16}, {"system": "web"}])
def test_a_listing_is_bound_to_its_snapshot(keys, store, manifest, other):
    other = replace(manifest, **other)
    for part in range(len(manifest.listing_bytes)):
        data = store.get(layout.make_listing_part_key("nas", SNAPSHOT, part))
        store.create(layout.make_listing_part_key(other.system, other.id, part), data)
    with pytest.raises(DamageError, match="authentication"):
        Listing(keys, other)


def test_a_damaged_page_loses_only_its_entries(keys, store, manifest):
    key = layout.make_listing_part_key("nas", SNAPSHOT, 0)
    data = store.objects.pop(key).data
    store.create(key, data[:30] + bytes([data[30] ^ 1]) + data[31:])
    listing, lost = Listing(keys, manifest), []
    with pytest.raises(DamageError):
        list(listing.iter_entries())
    paths = [entry.path for entry in listing.iter_entries(on_damage=lambda page, _: lost.append(page))]
    assert paths == PATHS[PATHS.index(lost[0].last_path) + 1 :]

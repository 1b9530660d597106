"""BatchDedup with a dictionary, as the reference for the engines."""

from hypothesis import strategies as st

from tests.jobs.recipes_only import make_fingerprint

_SNAPSHOT = st.tuples(st.sampled_from("abc"), st.lists(st.integers(0, 90), max_size=40))
BATCHES = st.lists(
    st.tuples(st.lists(_SNAPSHOT, min_size=1, max_size=4), st.booleans()), min_size=1, max_size=4
)
"""Each batch is some snapshots, and whether its uploads finish before the next batch is planned."""


def check_against_reference(repo, batches):
    """Run `batches`, compare the result with the reference, and return every snapshot's addresses."""
    contents, owners = {}, {}
    for snapshots, finishes in batches:
        names = []
        for system, block_ids in snapshots:
            blocks = [make_fingerprint(block_id, shared_prefixes=True) for block_id in block_ids]
            names.append(repo.submit(system, blocks))
            contents[names[-1]] = blocks
        for name in reversed(names):
            for block in contents[name]:
                owners.setdefault(block, name)
        repo.complete_uploads() if finishes else repo.dedup()
    repo.complete_uploads()

    assert sorted(repo.uploaded) == sorted(owners)
    state, address_of = repo.read_state(), {}
    assert state.index.row_count == len(owners)
    for name, blocks in contents.items():
        assert state.snapshots[name].state == "ready"
        assert state.snapshots[name].new_blocks == list(owners.values()).count(name)
        assert repo.restore_fingerprints(name) == blocks
        for block, address in zip(blocks, repo.read_addresses(name), strict=True):
            assert address_of.setdefault(block, address) == address
    return [repo.read_addresses(name) for name in contents]

"""Helpers that restore as another user, forge listings, and inspect the target."""

import os
import stat
from pathlib import Path

from msgspec.structs import replace

from coldfold_agent.listing.reader import Listing
from coldfold_agent.listing.writer import ListingWriter
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_storage import layout

NOBODY = 65534
IS_ROOT = os.geteuid() == 0


class Target:
    """A directory to restore into as `uid`, which may differ from the current user only for root."""

    def __init__(self, directory, uid):
        self.directory, self.uid = Path(directory), uid
        self.root = self.directory / "target"
        self.is_root = uid == 0

    def get_path(self, system):
        """Return the directory that receives the files of `system`."""
        return self.root / system.source.relative_to("/")

    def restore(self, system, snapshot, **options):
        if isinstance(snapshot, str):
            snapshot = system.fleet.get_snapshot(snapshot)
        request = RestoreRequest(self.root, **{"flush": False, **options})
        return self.run(lambda: restore_snapshot(system.agent, snapshot, request))

    def write(self, system, files):
        def write():
            for name, content in files.items():
                (self.get_path(system) / name).parent.mkdir(parents=True, exist_ok=True)
                (self.get_path(system) / name).write_bytes(content)

        self.run(write)

    def run(self, action):
        if self.uid == os.geteuid():
            return action()
        # The saved uid stays 0, which allows switching back.
        groups, gids, uids = os.getgroups(), os.getresgid(), os.getresuid()
        try:
            os.setgroups([])
            os.setresgid(self.uid, self.uid, self.uid)
            os.setresuid(self.uid, self.uid, 0)
            return action()
        finally:
            os.setresuid(*uids)
            os.setresgid(*gids)
            os.setgroups(groups)


def forge_listing(system, snapshot, edit):
    """Return the snapshot with its listing entries replaced by `edit(entries)`."""
    snapshot, store = system.fleet.get_snapshot(snapshot), system.fleet.repository.store
    entries = list(Listing(system.agent.keys, snapshot.manifest).iter_entries())
    store.delete([info.key for info in store.list(layout.make_listing_prefix(system.name, snapshot.id))])
    writer = ListingWriter(system.agent.keys, system.name, snapshot.id, store.create)
    for entry in edit(entries):
        writer.index.block_count = entry.first_block
        writer.add(entry, entry.block_count)
    writer.index.block_count = snapshot.manifest.block_count
    return replace(snapshot, manifest=replace(snapshot.manifest, listing_bytes=writer.finish()))


def make_field_editor(changes):
    """Return an `edit` function for `forge_listing` that sets fields, by base name."""
    return lambda entries: [replace(e, **changes.get(os.path.basename(e.path).decode(), {})) for e in entries]


def describe_tree(directory):
    """Return the content and metadata of each path, except its owner."""
    descriptions = {}
    for parent, directories, names in os.walk(os.fsencode(directory)):
        for path in (os.path.join(parent, name) for name in directories + names):
            stat_result = os.lstat(path)
            content = None
            if stat.S_ISREG(stat_result.st_mode):
                content = Path(os.fsdecode(path)).read_bytes(), stat_result.st_nlink
            elif stat.S_ISLNK(stat_result.st_mode):
                content = os.readlink(path), stat_result.st_nlink
            xattrs = {
                name: os.getxattr(path, name)
                for name in os.listxattr(path, follow_symlinks=False)
                if not name.startswith("security.")
            }
            name = os.path.relpath(path, os.fsencode(directory))
            descriptions[name] = (
                stat.filemode(stat_result.st_mode),
                stat_result.st_mtime_ns,
                content,
                xattrs,
            )
    return descriptions


def get_omitted(report):
    return {os.path.basename(row.path): row.reason for row in report.omitted}


def record_container_reads(fleet, action=lambda request: None):
    """Return a list that collects the container reads. `action` runs after each."""
    reads = []

    def observe(request):
        if request.operation == "get" and request.key.startswith(layout.DATA):
            reads.append(request)
            action(request)

    fleet.repository.metered.observer = observe
    return reads


def sum_read_bytes(reads):
    return sum(request.size_bytes for request in reads)


def list_keys(fleet, prefix):
    return [info.key for info in fleet.store.list(prefix)]


def flip_bit(fleet, key, offset):
    data = bytearray(fleet.store.get(key))
    data[offset] ^= 1
    fleet.store.objects[key] = fleet.store.objects[key]._replace(data=bytes(data))

"""The reference model: what each source contained, and so what each snapshot must contain."""

import os
from dataclasses import dataclass, field


class InvariantViolation(BaseException):
    """An invariant does not hold. It is no Exception, so that no handler in the product can catch it."""


def require(condition, message):
    if not condition:
        raise InvariantViolation(message)


class Source:
    """A directory that one agent backs up.

    Source "a" is on system "a"; "a-second" is another directory of the same agent, and "a-clone" is on
    another agent that uses the same system name.
    """

    def __init__(self, directory, scheduler):
        self.directory, self._scheduler, self.name = directory, scheduler, directory.name
        self.system, self.agent_id = self.name[0], self.name.removesuffix("-second")
        self.versions = [{}]
        """The readable files after each change."""
        self.unreadable_paths, self._unmounted_files, self._deletions = set(), None, []
        directory.mkdir()

    @property
    def files(self):
        return self.versions[-1]

    def change(self, name, content):
        """Write the file `name`, or remove it if `content` is None."""
        path = self.directory / name
        self.unreadable_paths.discard(bytes(path))
        if content is None:
            path.unlink()
            self._deletions.append((len(self.versions), name))
        else:
            path.write_bytes(content)
            # Every version gets its own time, as the real clock would be too coarse.
            os.utime(path, (self._scheduler.time + len(self.versions),) * 2)
        self.versions.append({n: c for n, c in (self.files | {name: content}).items() if c is not None})

    def make_unreadable(self, name):
        """Modify the file, so that no cache entry matches, and refuse to open it until its next change."""
        self.change(name, self.files[name] + b"locked")
        self.unreadable_paths.add(bytes(self.directory / name))
        del self.versions[-1][name]

    @property
    def is_unmounted(self):
        return self._unmounted_files is not None

    def unmount(self):
        self._unmounted_files = dict(self.files)
        for path in sorted(self.directory.iterdir()):
            self.change(path.name, None)

    def remount(self):
        files, self._unmounted_files = self._unmounted_files, None
        for name, content in files.items():
            self.change(name, content)

    def list_deleted_names(self, since_version):
        return {name for version, name in self._deletions if version >= since_version}


@dataclass
class ExpectedSnapshot:
    """The model of one snapshot, from the time that its manifest is stored."""

    source: Source
    first_version: int
    versions: list[dict[str, bytes]]
    """The source's versions while the submit ran."""
    submit_start_time: float
    manifest_time: float
    accepts_shrink: bool
    file_names: frozenset[str] = frozenset()
    omitted_names: frozenset[str] = frozenset()
    was_ingested: bool = False
    was_forgotten: bool = False
    has_seen_clock_jump: bool = False
    was_ready: bool = False
    is_dropped: bool = False
    forgotten: float | None = None
    """When it was forgotten, by the simulated clock."""
    wait_starts: dict[int, float] = field(default_factory=dict)
    """By container of another agent that it awaits, when the wait began."""
    first_waited: dict[str, float] = field(default_factory=dict)
    """By other agent, when it first awaited one of that agent's containers."""

    def may_contain(self, name, content):
        """Return True if the file had `content` during the submit. None means that it was absent."""
        return any(version.get(name) == content for version in self.versions)

    def has_changed(self, name):
        first, *later = self.source.versions[self.first_version :]
        return any(version.get(name) != first.get(name) for version in later)

    def compare(self, snapshot, files, lost=()):
        for name in sorted({name for version in (files, *self.versions) for name in version} - set(lost)):
            require(self.may_contain(name, files.get(name)), f"{snapshot} gives wrong bytes for {name}")

"""Drives the real agent and jobs in this process, or the real command line in another.

fleet = Fleet(tmp_path, tiny=True)
system = fleet.add_system("nas").write_files({"a/file": b"content"})
snapshot = system.backup()  # or: system.submit(); fleet.dedup(); system.upload(); fleet.finalize()
assert system.restore_and_read(snapshot) == system.read_files()
"""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from msgspec.structs import replace

from coldfold.workflows.backup import run_backup
from coldfold.workflows.init import init_repository, make_config
from coldfold_agent.agent import Agent
from coldfold_agent.keys.keyring import KdfParameters
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.progress import Progress
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_agent.submit.request import SubmitRequest
from coldfold_agent.submit.submit import submit_snapshot
from coldfold_agent.upload.upload import upload_containers
from coldfold_jobs.dedup.batch import run_batch_dedup
from coldfold_jobs.engines.local import LocalEngine
from coldfold_jobs.finalize import run_finalize
from coldfold_placement.policy import make_policy
from coldfold_storage.catalogue import list_snapshots
from coldfold_storage.config import ChunkSizes
from coldfold_storage.repository import open_repository
from coldfold_storage.store.memory import MemoryStore
from coldfold_storage.timeouts import Timeouts
from tests.runtimes import ManualRuntime

PASSPHRASE = "test passphrase"
COMMAND = (sys.executable, "-m", "coldfold")
FAST_KDF = KdfParameters(memory_kib=32, passes=1, lanes=1)
TINY_CHUNKING = ChunkSizes(64, 256, 1024)


class RecordingProgress(Progress):
    def __init__(self):
        self.lines = []

    def warn(self, line):
        self.lines.append(line)


class Fleet:
    """A new repository: in memory, on `store`, or at `location` (where the command line can open it too).

    `tiny` makes blocks of about 300 bytes, containers of 4 KiB and recipe parts of 64 blocks.
    Other keywords replace fields of the Config, such as part_blocks, bucket_entries, chunking or timeouts.
    """

    def __init__(
        self, directory, store=None, runtime=None, *, location=None, tiny=False, policy=None, **config
    ):
        self.directory = Path(directory)
        self.runtime = runtime or ManualRuntime()
        self.store = store if store or location else MemoryStore(self.runtime)
        self.location = str(location or "memory")
        policy = policy or (make_policy(container_bytes=4096) if tiny else make_policy())
        if tiny:
            config = {"chunking": TINY_CHUNKING, "part_blocks": 64, **config}
        config = replace(make_config(self.runtime, policy, ChunkSizes(), Timeouts()), **config)
        self.repository = open_repository(self.location, self.runtime, self.store, config)
        init_repository(self.repository, PASSPHRASE, FAST_KDF)

    def add_system(self, name, repository=None, *, agent_id=""):
        """`repository` is another view of the same one, for instance through a faulty store.

        Each `agent_id` is a separate host, with its own source and state directories.
        """
        return AgentSystem(self, name, repository or self.repository, agent_id)

    def dedup(self, **options):
        return run_batch_dedup(self.repository, LocalEngine(self.runtime), **options)

    def finalize(self):
        return run_finalize(self.repository)

    def list_snapshots(self, system=None):
        return list_snapshots(self.repository, system)

    def get_snapshot(self, name):
        return next(
            snapshot for snapshot in list_snapshots(self.repository, forgotten=True) if snapshot.id == name
        )


class AgentSystem:
    """Its files are in `source`. Keywords of `submit` and `backup` are fields of SubmitRequest."""

    def __init__(self, fleet, name, repository, agent_id=""):
        self.fleet, self.name = fleet, name
        self.source = fleet.directory / name / agent_id / "source"
        self.source.mkdir(parents=True, exist_ok=True)
        self.state_dir = fleet.directory / name / agent_id / "state"
        progress = RecordingProgress()
        self.warnings = progress.lines
        self.agent = Agent(
            repository, UnlockedKeys(repository, PASSPHRASE), name, self.state_dir, progress, agent_id
        )

    def write_files(self, files):
        """None removes the file."""
        for name, content in files.items():
            path = self.source / name
            if content is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return self

    def read_files(self):
        return read_files(self.source)

    def make_request(self, *paths, **options):
        if isinstance(self.agent.repository.runtime, ManualRuntime):
            self.agent.repository.runtime.sleep(1)  # Snapshots are ordered by their times.
        return SubmitRequest(paths or (() if options.get("stream") else [self.source]), **options)

    def submit(self, *paths, **options):
        """Returns the snapshot's id."""
        return submit_snapshot(self.agent, self.make_request(*paths, **options)).manifest.id

    def upload(self):
        return upload_containers(self.agent)

    def backup(self, *paths, **options):
        """Returns the id of a ready snapshot."""
        result = run_backup(self.agent, self.make_request(*paths, **options)).snapshot
        assert result.state == "ready", result
        return result.id

    def restore(self, snapshot, **options):
        """Returns what `source` became in a new directory, and the report. Keywords are RestoreRequest's."""
        target = Path(tempfile.mkdtemp(prefix="restored-", dir=self.source.parent))
        request = RestoreRequest(target, **{"flush": False, **options})
        report = restore_snapshot(self.agent, self.fleet.get_snapshot(snapshot), request)
        return target / self.source.relative_to("/"), report

    def restore_and_read(self, snapshot):
        """What `read_files` was, according to a restore that must leave nothing out."""
        directory, report = self.restore(snapshot)
        assert not report.omitted, report
        return read_files(directory)


def read_files(directory):
    paths = (Path(parent, name) for parent, _, names in os.walk(directory) for name in names)
    return {
        str(p.relative_to(directory)): p.read_bytes() for p in paths if p.is_file() and not p.is_symlink()
    }


def make_environment(repository=None, env=None):
    variables = {**os.environ, "COLDFOLD_PASSWORD": PASSPHRASE, "COLDFOLD_SYSTEM": "test", **(env or {})}
    if repository is not None:
        variables["COLDFOLD_REPOSITORY"] = repository
    return {name: str(value) for name, value in variables.items() if value is not None}


def make_random_bytes(size_bytes, seed=0):
    return random.Random(seed).randbytes(size_bytes)


def run_coldfold(*arguments, repository=None, expected_exit_code=0, env=None, prefix=(), **options):
    """Runs the command line and checks its exit code, unless `expected_exit_code` is None.

    None in `env` unsets.
    """
    options = {
        "text": True,
        "timeout": 120,
        **({} if "input" in options else {"stdin": subprocess.DEVNULL}),
        **options,
    }
    command = [*prefix, *COMMAND, *map(str, arguments)]
    result = subprocess.run(command, env=make_environment(repository, env), capture_output=True, **options)
    assert "Traceback" not in str(result.stderr), result.stderr
    assert expected_exit_code in (None, result.returncode), (result.returncode, result.stdout, result.stderr)
    return result


def run_coldfold_json(*arguments, **options):
    return json.loads(run_coldfold("--json", *arguments, **options).stdout)

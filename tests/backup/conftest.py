import pytest

from coldfold_agent.keys.keyring import KdfParameters
from coldfold_agent.keys.passphrases import create_keys
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.submit import consistent_reads, reading
from coldfold_placement.policy import make_policy
from coldfold_storage.config import ChunkSizes, Config
from coldfold_storage.repository import open_repository
from coldfold_storage.runtime import Runtime
from coldfold_storage.store.memory import MemoryStore
from tests.harness import Fleet
from tests.runtimes import ManualRuntime


@pytest.fixture
def store():
    return MemoryStore(ManualRuntime())


@pytest.fixture
def keys(store):
    repository = open_repository(
        "memory", ManualRuntime(), store, Config("one", make_policy(), ChunkSizes(64, 256, 1024))
    )
    create_keys(repository, "first", KdfParameters(32, 1, 1))
    return UnlockedKeys(repository, "first")


@pytest.fixture
def disk_system(tmp_path):
    """A repository that the command line can open, and the system that it acts as."""
    return Fleet(tmp_path, runtime=Runtime(), location=tmp_path / "repository").add_system("test")


@pytest.fixture
def reliable_signatures(monkeypatch):
    """Make files that a test has just written cacheable, also on tmpfs."""
    monkeypatch.setattr(reading, "_TICK_NS", -(10**9))
    monkeypatch.setattr(reading, "_COARSE_TICK_NS", -(10**9))
    monkeypatch.setattr(consistent_reads, "MEMORY_FILE_SYSTEMS", ())

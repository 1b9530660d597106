import os
import subprocess
import tempfile

import pytest

from coldfold_agent.listing import writer
from coldfold_agent.restore import recipe, scratch
from coldfold_agent.restore import target as target_module
from coldfold_agent.submit import contents
from tests.harness import Fleet, make_random_bytes
from tests.restore.support import IS_ROOT, NOBODY, Target


@pytest.fixture
def target(tmp_path):
    yield Target(tmp_path, os.geteuid())
    subprocess.run(["chmod", "-R", "u+rwX", tmp_path], check=True)


@pytest.fixture(scope="session")
def _preloaded_modules(tmp_path_factory):
    """Another user may be unable to read the interpreter's files, so lazy imports must have happened."""
    directory = tmp_path_factory.mktemp("imports")
    system = Fleet(directory, tiny=True).add_system("nas").write_files({"file": make_random_bytes(9000)})
    Target(directory, os.geteuid()).restore(system, system.backup(), reuse=[directory / "nas" / "state"])


@pytest.fixture(params=["root", "user"] if IS_ROOT else ["user"])
def user_target(request, _preloaded_modules):
    # Not below tmp_path, which only its owner may enter.
    directory = tempfile.mkdtemp(prefix="coldfold-test-")
    uid = NOBODY if IS_ROOT and request.param == "user" else os.geteuid()
    os.chown(directory, uid, -1)
    yield Target(directory, uid)
    subprocess.run(["chmod", "-R", "u+rwX", directory], check=True)
    subprocess.run(["rm", "-rf", directory], check=True)


@pytest.fixture
def small_limits(monkeypatch):
    """Shrink the batch, page and segment limits, so that a few kilobytes exceed them all."""
    monkeypatch.setattr(recipe, "BATCH_BYTES", 3000)
    monkeypatch.setattr(recipe, "_GROUP_ENTRIES", 5)
    monkeypatch.setattr(target_module, "_ROUND_FILES", 3)
    monkeypatch.setattr(scratch, "_CHUNK_WEIGHT", 50)
    monkeypatch.setattr(writer, "PAGE_BYTES", 600)
    monkeypatch.setattr(contents, "SEGMENT_BLOCKS", 16)

import os

import pytest
from hypothesis import HealthCheck, settings

from tests.harness import Fleet
from tests.servers import object_stores
from tests.servers.tools import get_java_home

settings.register_profile(
    "repeatable", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("repeatable")


def pytest_configure():
    """Before any fixture of any scope, cut the tests off from the developer's clouds and repository."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "COLDFOLD_")):
            del os.environ[name]
    os.environ.update(object_stores.OFFLINE_ENVIRONMENT)


@pytest.fixture(autouse=True)
def _isolate_state_directory(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COLDFOLD_STATE_DIR", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path, tiny=True)


@pytest.fixture
def agent_system(fleet):
    return fleet.add_system("nas")


@pytest.fixture(scope="session")
def java():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_HOME", str(get_java_home()))
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        yield get_java_home()


@pytest.fixture(scope="session")
def moto_server(tmp_path_factory):
    with object_stores.run_moto(tmp_path_factory.mktemp("moto")) as server:
        yield server


@pytest.fixture(scope="session")
def seaweed_server(tmp_path_factory):
    with object_stores.run_seaweedfs(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


@pytest.fixture(scope="session")
def azurite_server(tmp_path_factory):
    with object_stores.run_azurite(tmp_path_factory.mktemp("azurite")) as server:
        yield server


def _create_bucket(server, monkeypatch):
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server.create_bucket()


@pytest.fixture
def moto_bucket(moto_server, monkeypatch):
    return _create_bucket(moto_server, monkeypatch)


@pytest.fixture
def seaweed_bucket(seaweed_server, monkeypatch):
    return _create_bucket(seaweed_server, monkeypatch)


@pytest.fixture
def azurite_bucket(azurite_server, monkeypatch):
    return _create_bucket(azurite_server, monkeypatch)

import pytest

from tests.harness import Fleet


@pytest.fixture
def fleet(tmp_path):
    return Fleet(tmp_path, tiny=True)

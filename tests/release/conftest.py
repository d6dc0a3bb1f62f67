import pytest

from tests.release import samples


@pytest.fixture
def artifact(tmp_path):
    return samples.artifact(tmp_path / "artifact")

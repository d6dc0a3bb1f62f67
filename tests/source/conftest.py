import shutil
from functools import cache

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    """The folder of a family's clean checkpoint. Tests leave it as it is."""
    return cache(lambda family: tiny.save(tmp_path_factory.mktemp(family) / "tiny", family))


@pytest.fixture
def copy_of(clean, tmp_path):
    return lambda family: shutil.copytree(clean(family), tmp_path / "tiny")


@pytest.fixture
def folder(copy_of):
    return copy_of("gpt2")

import itertools

import pytest
import torch
import transformers

from tests import tiny
from tests.converting import attempt

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
transformers.logging.disable_progress_bar()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="give every family every degree, dtype and planted fault")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


@pytest.fixture(scope="session")
def tiny_source(tmp_path_factory):
    """A tiny checkpoint's folder, shared between tests: do not change it."""
    saved = {}

    def source(family, **settings):
        key = repr((family, sorted(settings.items())))
        if key not in saved:
            saved[key] = tiny.save(tmp_path_factory.mktemp(family) / family, family, **settings)
        return saved[key]

    return source


@pytest.fixture
def convert(tmp_path):
    """Converts into a new folder, with the emulator's evidence, and returns the report even of a failure."""
    numbers = itertools.count()

    def run(source, *arguments, **options):
        return attempt(source, tmp_path / f"artifact{next(numbers)}", *arguments, **options)

    return run

import itertools

import pytest
import torch
import transformers

from tests import tiny
from tests.converting import attempt

torch.set_num_threads(1)  # the models are tiny, and the tests run in parallel
transformers.logging.disable_progress_bar()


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

"""Artifacts of format version 1 must open in every later release. The fixtures are never regenerated.

Their source is a tiny GPT-J whose keys needed centring, so they hold rewrites and a recorded repair.
"""

from pathlib import Path

import pytest

import llmconv
from llmconv.release.verify import verify
from tests.converting import distance, random_rows, rows_alone

FIXTURES = Path(__file__).parent.parent / "fixtures" / "format-1"


@pytest.mark.parametrize("target", ["neuron", "deepspeed"])
def test_a_format_1_artifact_verifies_validates_and_loads(target):
    folder, source = FIXTURES / target, FIXTURES / "source"
    assert verify(str(folder)).verdict == "pass"
    assert llmconv.check(folder, source, check="emulator").verdict == "pass"
    ids, mask = random_rows(20)
    logits = llmconv.load(folder, backend="emulator")(ids).logits
    assert distance(logits, rows_alone(source, ids, mask), mask) < 2e-2

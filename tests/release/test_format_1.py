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


@pytest.mark.parametrize("target", ["neuron", "deepspeed"])
def test_a_format_1_artifact_is_up_to_date_and_can_be_labelled_and_signed(target, keys, tmp_path):
    out = tmp_path / "out"
    options = llmconv.publish(FIXTURES / target, out, label="v1", sign=keys.private).options
    settings = {"tp": options.degree, "dtype": options.dtype, "max_tokens": options.max_length, "check": "emulator"}
    assert getattr(llmconv, f"to_{target}")(FIXTURES / "source", out, **settings).up_to_date
    assert verify(out, label="v1", key=keys.public).verdict == "pass"

"""After a repair, only what it changed is done again, and the result is that of a check from scratch."""

from collections import Counter

import pytest

import llmconv
from llmconv.pipeline import building
from llmconv.validate.layerwise import LayerwiseComparison
from tests import tiny
from tests.convert.test_repairs import gptj_with_offset_keys
from tests.converting import edit


@pytest.fixture
def written(monkeypatch):
    """The keys that each call of the writer wrote."""
    calls, write = [], building.write

    def watched(plan, *rest):
        calls.append([output.name.key for output in plan.outputs()])
        return write(plan, *rest)

    monkeypatch.setattr(building, "write", watched)
    return calls


def assert_same_from_scratch(report):
    again = llmconv.check(report.artifact, check="emulator")
    assert (again.verdict, again.precision, again.stages) == ("pass", report.precision, report.stages)


def test_centred_keys_rewrite_the_biases_and_reuse_the_sources_pass(convert, tmp_path, written, monkeypatch):
    source, advance, ran = gptj_with_offset_keys(tmp_path / "source"), LayerwiseComparison._advance_source, Counter()

    def counted(*arguments):
        outputs = advance(*arguments)
        ran[len(written)] += outputs is not None
        return outputs

    monkeypatch.setattr(LayerwiseComparison, "_advance_source", counted)
    report = convert(source, "neuron", 2, "f16")
    assert len(written) == 2 and not any("query_key_value.weight" in key or "mlp" in key for key in written[1])
    assert ran[1] > 0 == ran[2]
    assert_same_from_scratch(report)


def test_a_centred_head_is_all_that_is_written_and_run_again(convert, tmp_path, written, monkeypatch):
    def plant(tensors):
        tensors["gpt_neox.final_layer_norm.weight"][0], tensors["gpt_neox.final_layer_norm.bias"][0] = 0, 1
        tensors["embed_out.weight"][:, 0] = 1500

    layer, layers = LayerwiseComparison._layer, []
    monkeypatch.setattr(LayerwiseComparison, "_layer", lambda *args: layers.append(args[1]) or layer(*args))
    report = convert(edit(tiny.save(tmp_path / "source", "gpt_neox"), plant), "neuron", 2, "f16")
    assert (written[1:], layers) == ([["embed_out.weight"]], [0, 1])
    assert_same_from_scratch(report)

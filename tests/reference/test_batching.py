"""Passes that run together give what they give alone, and read each expert once."""

from collections import Counter
from functools import partial

import pytest
import torch
import transformers

import llmconv
from llmconv.emulation.arithmetic import Arithmetic
from llmconv.policies import MODEL_TYPES
from llmconv.reference import batching, model
from llmconv.reference.batching import call_batched, run_together
from llmconv.reference.modes import HalfMode, ScoreJitter
from llmconv.reference.rounding import Substitution
from llmconv.reference.weights import StoredWeights
from llmconv.source.weights.tensors import StoredTensor
from llmconv.transformers_compat import convert_to_saved_tensors
from tests import tiny
from tests.text import sources


def test_calls_with_one_key_become_one_call():
    batch_sizes = []

    def scale(factor, rows):
        batch_sizes.append(len(rows))
        return rows * factor

    def run(rows, *factors):
        for factor in factors:
            rows = call_batched(factor, partial(scale, factor), rows)
        return rows.tolist()

    one, two, three = torch.tensor([1]), torch.tensor([2, 3]), torch.tensor([4, 5, 6])
    functions = [partial(run, one, 10, 7), partial(run, two, 10), partial(run, three, 2, 7), partial(run, one)]
    assert run_together(functions) == [[70], [20, 30], [56, 70, 84], [1]]
    assert batch_sizes == [3, 3, 4]
    assert run(two, 10) == [20, 30]


def test_functions_wait_while_enough_tokens_are_paused():
    batch_sizes = []

    def negate(rows):
        batch_sizes.append(len(rows))
        return -rows

    def run(rows):
        return call_batched("second", negate, call_batched("first", negate, rows)).tolist()

    inputs = torch.arange(5 * batching.MAX_TOKENS // 2).chunk(5)
    assert run_together(partial(run, rows) for rows in inputs) == [rows.tolist() for rows in inputs]
    assert batch_sizes == [batching.MAX_TOKENS] * 4 + [batching.MAX_TOKENS // 2] * 2


def test_nested_groups_share_their_calls():
    batch_sizes = []

    def scale(factor, rows):
        batch_sizes.append(len(rows))
        return call_batched("inside a batched function", torch.mul, rows, torch.full_like(rows, factor))

    def run(value, *factors):
        rows = torch.tensor([value])
        for factor in factors:
            rows = call_batched(factor, partial(scale, factor), rows)
        return int(rows)

    first = partial(run_together, [partial(run, 1, 10, 7), partial(run, 2, 10)])
    second = partial(run_together, [partial(run, 3, 10, 7, 2)])
    assert run_together([first, second, partial(run, 4, 10)]) == [[70, 20], [420], 40]
    assert batch_sizes == [4, 2, 1]


@pytest.mark.parametrize("nested", [False, True])
def test_an_exception_unwinds_the_paused_functions(nested):
    unwound = []

    def wait():
        try:
            call_batched("key", torch.neg, torch.ones(1))
        finally:
            unwound.append(True)

    with pytest.raises(ZeroDivisionError):
        run_together([partial(run_together, [wait]) if nested else wait, lambda: 1 / 0])
    assert unwound == [True]
    assert batching._thread.scheduler is None
    assert call_batched("key", torch.neg, torch.ones(1)) == -1


@pytest.fixture
def every_matrix_is_large(monkeypatch):
    monkeypatch.setattr(model, "FAST_MATMUL_MIN_HIDDEN_SIZE", 0)
    monkeypatch.setattr("llmconv.numerics.MIN_ONEDNN_ELEMENTS", 0)
    monkeypatch.setattr(batching, "MIN_BATCHED_ELEMENTS", 0)
    monkeypatch.setattr("llmconv.emulation.arithmetic.MIN_BATCHED_ELEMENTS", 0)


def open_bf16_reference(family, folder):
    """Returns a reference that reads bf16 weights, and transformers' fp32 model with the same values."""
    whole = transformers.AutoModelForCausalLM.from_pretrained(
        tiny.save(folder, family), attn_implementation="eager", dtype=torch.float32
    )
    for weight in whole.parameters():
        weight.data = weight.data.bfloat16().float()
    stored = {key: value.bfloat16() for key, value in convert_to_saved_tensors(whole, whole.state_dict()).items()}
    dtypes = dict.fromkeys(stored, torch.bfloat16)
    return model.Reference(whole.config, dtypes, stored.__getitem__, torch.device("cpu")), whole


@pytest.mark.parametrize("family", MODEL_TYPES)
@torch.no_grad()
def test_batched_layers_with_bf16_weights_compute_in_fp32(family, every_matrix_is_large, tmp_path):
    reference, whole = open_bf16_reference(family, tmp_path / "source")
    generator = torch.Generator().manual_seed(0)
    batches = [torch.randint(3, 50, shape, generator=generator) for shape in ((1, 9), (3, 4), (1, 1))]
    expected = [whole(ids, output_hidden_states=True, use_cache=False).hidden_states for ids in batches]
    with reference.loaded(0):
        found = run_together(
            partial(reference.layer, 0, hidden[0], torch.ones_like(ids).bool())
            for ids, hidden in zip(batches, expected, strict=True)
        )
    for outputs, hidden in zip(found, expected, strict=True):
        assert (outputs.output - hidden[1]).norm() < 1e-5 * hidden[1].norm()


@pytest.mark.parametrize("native_bf16", [True, False])
@pytest.mark.parametrize("family", ["mixtral", "gpt_neox"])
@torch.no_grad()
def test_a_pass_keeps_its_mode_and_substitutions_to_itself(
    family, native_bf16, every_matrix_is_large, monkeypatch, tmp_path
):
    monkeypatch.setattr("llmconv.numerics.has_bf16_instructions", lambda: native_bf16)
    reference, whole = open_bf16_reference(family, tmp_path / "source")
    hidden = torch.randn(2, 6, whole.config.hidden_size, generator=torch.Generator().manual_seed(0))
    run = partial(reference.layer, 0, hidden, torch.ones(2, 6).bool())
    passes = [
        partial(run, mode=HalfMode(torch.bfloat16, half_scores=True)),
        run,
        partial(run, substitution=Substitution(tanh_gelu=True, eps=0.1)),
        partial(run, mode=ScoreJitter(), attention=hidden.flip(1)),
    ]
    with reference.loaded(0):
        alone = [each() for each in passes]
        together = run_together(passes)
        afterward = run()
    assert (alone[0].output - alone[1].output).norm() > 1e-4 * alone[1].output.norm()
    for found, wanted in zip([*together, afterward], [*alone, alone[1]], strict=True):
        for part in ("context", "attention", "mlp", "output"):
            torch.testing.assert_close(getattr(found, part), getattr(wanted, part), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("target", ["nxd", "neuron"])
def test_an_artifacts_expert_is_read_three_times_with_or_without_a_few_prompts(
    target, every_matrix_is_large, monkeypatch, tmp_path
):
    source, reads, read = sources.save(tmp_path / "source", "like_llama_3", "mixtral"), Counter(), StoredTensor.read

    def count(stored):
        reads[stored.path, stored.layout.start] += "expert" in (stored.key or stored.path.name)
        return read(stored)

    monkeypatch.setattr(StoredTensor, "read", count)
    most = []
    for number, prompts in enumerate((None, ["one", "two more", "a third prompt", "and the last one"])):
        reads.clear()
        convert = getattr(llmconv, f"to_{target}")
        report = convert(source, tmp_path / str(number), tp=2, dtype="bf16", check="emulator", prompts=prompts)
        assert report.verdict == "pass"
        most.append(max(reads.values()))
        # By the structure check, the fp32 parity check, and the two 16-bit passes together.
        assert max(count for (path, _), count in reads.items() if source not in path.parents) == 3
    assert 0 < most[1] <= most[0]


def test_a_pass_that_records_its_peak_shares_no_expert_call():
    plain, watched = Arithmetic(torch.float16), Arithmetic(torch.float16, watch=True)
    assert plain.batching_key == Arithmetic(torch.float16).batching_key
    others = Arithmetic(torch.float32), watched, Arithmetic(torch.float16, watch=True)
    assert len({each.batching_key for each in (plain, *others)}) == 4


def test_an_expert_that_is_stored_alone_is_not_copied():
    built = tiny.build("qwen3_moe")
    saved = convert_to_saved_tensors(built, built.state_dict())
    down = StoredWeights(built, saved, saved.__getitem__).read("model.layers.0.mlp.experts.down_proj", expert=2)
    assert torch.equal(down, built.model.layers[0].mlp.experts.down_proj[2])
    assert down.data_ptr() == saved["model.layers.0.mlp.experts.2.down_proj.weight"].data_ptr()

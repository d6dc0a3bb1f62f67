"""Graph decoding on a CPU, against transformers. `test_decoding_gpu.py` runs the real graphs."""

from importlib.util import find_spec

import pytest

from llmconv.targets.deepspeed.ranks import run_ranks
from llmconv.targets.runtime import Run
from tests.targets.deepspeed import decoding_jobs, models

pytestmark = pytest.mark.skipif(not (find_spec("deepspeed") and find_spec("triton")), reason="needs DeepSpeed, Triton")

SMALL = {"hidden_size": 48, "num_attention_heads": 2}  # the interpreter's time goes by heads
CASES = {
    "interleaved-partial-rotary": ("gptj", SMALL | {"num_hidden_layers": 1}),
    "alternating-windows": ("gpt_neo", SMALL),
    "alibi": ("bloom", SMALL | {"num_hidden_layers": 1}),
    "post-norm": ("opt", SMALL | {"do_layer_norm_before": False, "num_hidden_layers": 1}),
    "grouped-normed-yarn": (
        "qwen3",
        {"num_attention_heads": 4, "num_hidden_layers": 1, "rope_parameters": models.YARN},
    ),
    "gated-gelu": ("gemma", SMALL | {"num_hidden_layers": 1, "num_key_value_heads": 1}),
    "rms-norm-biased": ("llama", SMALL | {"num_key_value_heads": 1, "attention_bias": True}),
}


def run(length, padding, decoded=1):
    return Run(*models.batch(length, padding, seed=length), length - decoded, tuple(range(length)))


RUNS = [run(42, (0, 29), decoded=2), run(2, (0,))]  # out of a window of 40, and a prompt of one token

# The model, its batch, and whether that takes a new graph. The workspace moves when batch size times tokens grows.
A, B = "interleaved-partial-rotary", "alibi"
TURNS = [
    (A, run(20, (0, 5)), True),
    (A, run(9, (0, 0)), False),  # another length, and no padding
    (A, run(12, (0,)), True),  # a smaller batch
    (A, run(5, (2, 0)), False),  # back to the first graph
    (B, run(30, (0,)), True),  # another model moves the workspace
    (A, run(5, (0, 1)), True),
    (B, run(8, (0,)), False),
]


@pytest.fixture(scope="module")
def artifacts(tmp_path_factory):
    return {
        name: models.converted(tmp_path_factory.mktemp(name), family, **settings)
        for name, (family, settings) in CASES.items()
    }


@pytest.fixture(scope="module")
def results(artifacts):
    return run_ranks(1, decoding_jobs.decode_on_cpu, artifacts, RUNS, [turn[:2] for turn in TURNS])


def error(logits, artifact, run):
    return models.worst_error(logits, models.source_of(artifact), run.ids, run.mask)


def test_graph_decoding(artifacts, results, subtests):
    """One test, so that parallel workers do not each start the job."""
    for name in CASES:
        with subtests.test("computes the source", case=name):
            assert results["uses_graphs"][name]
            for logits, played in zip(results["logits"][name], RUNS, strict=True):
                assert error(logits, artifacts[name], played) < 1e-5  # the other form of GELU gives 1e-4

    with subtests.test("a caller's autocast changes nothing"):
        assert error(results["autocast"], artifacts["gated-gelu"], RUNS[-1]) < 1e-5

    with subtests.test("a graph is reused until the batch size changes or the workspace moves, and few are kept"):
        logits, captures, kept = zip(*results["turns"], strict=True)
        assert list(captures) == [new for _, _, new in TURNS]
        assert max(kept) == 2
        for found, (name, played, _) in zip(logits, TURNS, strict=True):
            assert error(found, artifacts[name], played) < 1e-4

    first = artifacts[A], TURNS[0][1]
    with subtests.test("several tokens can follow a prompt"):
        assert error(results["appended"], *first) < 1e-4

    with subtests.test("the switch keeps decoding eager"):
        uses_graphs, warnings, logits = results["switch"]
        assert not uses_graphs and not warnings and error(logits, *first) < 1e-4

    with subtests.test("a kernel that cannot be built gives a warning, and eager decoding"):
        uses_graphs, (warning,), logits = results["triton"]
        assert not uses_graphs and "no compiler" in warning and error(logits, *first) < 1e-4

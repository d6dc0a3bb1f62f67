"""CUDA graphs against eager decoding, on DeepSpeed's real kernels."""

import functools
import gc
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import llmconv
from llmconv.errors import ArtifactError
from llmconv.targets.deepspeed import decoding, installation, runtime
from llmconv.targets.deepspeed.runtime import teacher_forced
from llmconv.targets.runtime import Run
from tests import tiny
from tests.targets.deepspeed import guards, models

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(bool(installation.unsupported_reason()), reason=str(installation.unsupported_reason())),
]

WIDE = {"hidden_size": 256}
LONG = {"hidden_size": 1024, "max_position_embeddings": 2048}

# Each is a family, a dtype and the source's settings.
CASES = {
    **{f"{family}-{dtype}": (family, dtype, WIDE) for family in tiny.DEEPSPEED_FAMILIES for dtype in ("f16", "bf16")},
    "llama-f32": ("llama", "f32", WIDE),
    "llama-narrow-biased": ("llama", "f16", {"attention_bias": True, "num_key_value_heads": 1}),
    "llama3-scaling-head-128": ("llama", "f16", {"rope_parameters": models.LLAMA3, **LONG}),
    "gptj-head-256": ("gptj", "f16", {"num_attention_heads": 4, "rotary_dim": 64, **LONG}),
    "bloom-long": ("bloom", "f16", {"hidden_size": 768, "num_attention_heads": 6}),
    "mistral-long-window": ("mistral", "f16", {"sliding_window": 1000, **LONG}),
    "yarn-scaling": ("qwen2", "f16", {"rope_parameters": models.YARN, **WIDE}),
    "neox-head-80-rotary-20": ("gpt_neox", "f16", {"hidden_size": 640, "rotary_pct": 0.25}),
    "opt-post-norm": ("opt", "f16", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}),
    "gpt2-scaled-by-layer": ("gpt2", "f16", {"scale_attn_by_inverse_layer_idx": True, **WIDE}),
    "olmo-clipped": ("olmo", "f16", {"clip_qkv": 1.5, **WIDE}),
}


def run(length, padding, decoded):
    return Run(*models.batch(length, padding), length - decoded, tuple(range(length - decoded, length)))


def engine_for(artifact, monkeypatch, graphs):
    monkeypatch.setenv(decoding.SWITCH, str(int(graphs)))
    engine = llmconv.load(artifact)._backend
    assert engine.uses_graphs == graphs
    return engine


def uncaptured(work, beside):
    output = work().clone()
    return SimpleNamespace(replay=lambda: output.copy_(work())), output


def decoded(engine, runs):
    """[tokens, vocab]: the logits of every decoding step."""
    return torch.cat([teacher_forced(engine, each).flatten(0, 1) for each in runs])


@torch.no_grad()
def expected(source, runs):
    """The same from transformers in f32, each sequence alone and unpadded."""
    rows = [(ids[keep.bool()], len(r.positions)) for r in runs for ids, keep in zip(r.ids, r.mask, strict=True)]
    return torch.cat([source(ids[None].cuda()).logits[0, -count:].cpu() for ids, count in rows])


def errors(found, wanted):
    return (found - wanted).norm(dim=-1) / wanted.norm(dim=-1)


@pytest.mark.parametrize("case", CASES)
def test_graphs_and_eager_decoding_agree(tmp_path, monkeypatch, case, record_property):
    family, dtype, settings = CASES[case]
    artifact = models.converted(tmp_path, family, dtype=dtype, **settings)
    graphs, eager, launched = (engine_for(artifact, monkeypatch, graphs) for graphs in (True, False, True))
    launched._capture = uncaptured
    longest = min(graphs.options.max_length, 2048)
    # A growing batch, padding, the edge of a window of 40, a prompt of one token, and the last cache position.
    runs = [run(12, (0,), 3), run(50, (0, 7, 30), 16), run(6, (0,), 5), run(longest, (0, 90, 3), 8)]
    runs.append(run(5, (0, 1, 2) * 3, 2))  # too large a batch for split matmuls
    found, usual = decoded(graphs, runs), decoded(eager, runs)
    assert torch.equal(found, decoded(launched, runs))

    source = expected(models.source_of(artifact).cuda(), runs)
    apart, ours, noise = errors(found, usual), errors(found, source), errors(usual, source)
    figures = {"apart": apart.max() / noise.max(), "error": ours.mean() / noise.mean(), "noise": noise.mean()}
    record_property("figures", json.dumps({name: float(value) for name, value in figures.items()}))
    assert noise.mean() < (5e-2 if dtype == "bf16" else 1e-2)
    assert figures["apart"] < 2  # two roundings of one computation lie up to 1.4 times the noise apart
    assert figures["error"] < 1.2


@pytest.mark.parametrize("family", ["llama", "gemma"])
@pytest.mark.parametrize(("dtype", "hidden"), [("f16", 256), ("bf16", 640), ("f32", 256)])
def test_the_triton_kernels_compute_what_deepspeeds_kernels_do(tmp_path, monkeypatch, family, dtype, hidden):
    from deepspeed.ops.transformer.inference.op_binding.base import BaseOp

    engine = engine_for(models.converted(tmp_path, family, dtype=dtype, hidden_size=hidden), monkeypatch, True)
    ours, theirs, config = engine._rms_layers, BaseOp.inference_module, engine._layers[0].config
    torch.manual_seed(0)
    residual, update, weight = 2 * torch.randn(3, 50, 1, hidden, device="cuda", dtype=engine._dtype)
    weight, eps = weight[0, 0], engine.spec.eps
    normed, total = theirs.pre_rms_norm(update, residual, weight, eps)
    pairs = [
        (ours.add_and_norm(residual, None, weight), theirs.rms_norm(residual, weight, eps)),
        (ours.add_and_norm(residual, update.transpose(0, 1), weight), normed),
        (residual, total),
        (ours.activate(update), theirs.gated_activation(update, torch.zeros_like(weight), config.mlp_act_func_type)),
    ]
    for found, wanted in pairs:  # in fp32, the other form of GELU would be 1e-4 away
        assert (found - wanted).float().norm() <= wanted.float().norm() * (1e-6 if dtype == "f32" else 2e-5)


@pytest.mark.parametrize("padding", [(0,), (0, 3, 8)])
@pytest.mark.parametrize("graphs", ["0", "1"])
@pytest.mark.parametrize("case", ["llama-f16", "gptj-f16", "bloom-f16", "opt-post-norm"])
def test_running_a_step_ahead_changes_no_token(tmp_path, monkeypatch, case, graphs, padding):
    family, dtype, sizes = CASES[case]
    monkeypatch.setenv(decoding.SWITCH, graphs)
    model = llmconv.load(models.converted(tmp_path, family, dtype=dtype, **sizes))
    ids, mask = models.batch(9, padding)

    def generate(device, **settings):  # the loop runs ahead only if the ids are on the GPU
        settings = {"max_new_tokens": 24, "pad_token_id": 0, "eos_token_id": None, "do_sample": False} | settings
        return model.generate(ids.to(device), attention_mask=mask.to(device), **settings).tolist()

    stop_tokens = [sequence[9 + 5 + number] for number, sequence in enumerate(generate("cpu"))]
    assert len(generate("cuda", eos_token_id=stop_tokens)[0]) <= 9 + 5 + len(padding)
    for settings in ({}, {"eos_token_id": stop_tokens}, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}):
        streamed = []
        streamer = SimpleNamespace(put=streamed.append, end=lambda: None)
        wanted = generate("cpu", **settings)
        assert generate("cuda", **settings) == generate("cuda", streamer=streamer, **settings) == wanted
        assert torch.stack(streamed[1:], 1).tolist() == [sequence[9:] for sequence in wanted]


@pytest.mark.parametrize("family", ["llama", "gptj"])
def test_a_callers_autocast_changes_no_logit(tmp_path, monkeypatch, family):
    artifact, runs = models.converted(tmp_path, family, dtype="bf16", **WIDE), [run(12, (0, 3), 4)]
    with torch.autocast("cuda", torch.float16):
        found = decoded(engine_for(artifact, monkeypatch, True), runs)
    assert torch.equal(found, decoded(engine_for(artifact, monkeypatch, True), runs))


def test_a_slow_step_or_a_slow_caller_changes_no_logit(tmp_path):
    """Each stream must wait for the other, and must not reuse memory that the other still reads."""
    model = llmconv.load(models.converted(tmp_path, "gpt2", dtype="f16", **WIDE))
    ids, mask = models.batch(9, (0, 3))
    settings = {"max_new_tokens": 12, "pad_token_id": 0, "eos_token_id": None, "do_sample": False}
    settings |= {"return_dict_in_generate": True, "output_logits": True}

    def generate(device, **more):
        output = model.generate(ids.to(device), attention_mask=mask.to(device), **settings, **more)
        return torch.stack(output.logits).cpu()

    def delay(result):
        torch.cuda._sleep(10**7)
        return result

    def fail(ids, scores):
        raise KeyError

    wanted, step = generate("cpu"), model._backend.step
    assert torch.equal(generate("cuda", logits_processor=[lambda ids, scores: delay(scores)]), wanted)
    model._backend.step = lambda *arguments, **keywords: step(*delay(arguments), **keywords)
    assert torch.equal(generate("cuda"), wanted)
    with pytest.raises(KeyError):
        generate("cuda", stopping_criteria=[fail])
    model._backend.step = step
    assert torch.equal(generate("cpu"), wanted)


def test_graphs_outlive_other_batches_other_models_and_a_moved_workspace(tmp_path, monkeypatch):
    artifacts = [models.converted(tmp_path / name, name, dtype="f16", **WIDE) for name in ("gptj", "bloom", "qwen3")]
    engines = [engine_for(artifact, monkeypatch, True) for artifact in artifacts]
    runs = [run(150, (0,) * 5, 3), run(31, (0, 0), 5), run(20, (0, 4), 5), run(9, (0,), 4)]  # each fits in the last
    with torch.inference_mode():
        first = [decoded(engine, runs) for engine in engines]
    for logits, artifact in zip(first, artifacts, strict=True):
        assert errors(logits, expected(models.source_of(artifact).cuda(), runs)).max() < 1e-2

    addresses, fences = set(), []
    for rows in (64, 128, 256):
        for engine, other, logits in zip(engines, engines[1:] + engines[:1], first, strict=True):
            other._workspace.release_workspace()
            fences += [torch.full((2**24,), 7, dtype=torch.uint8, device="cuda") for _ in range(4)]  # in its place
            decoded(other, [run(150, (0,) * rows, 2)])
            assert torch.equal(decoded(engine, runs), logits)
        addresses.add(engines[0]._workspace_address())
    assert len(addresses) > 1 and all((fence == 7).all() for fence in fences)

    del engines[0]
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # as a compiled model in the same process does
    torch.cuda.empty_cache()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(decoded, engines[-1], runs).result(), first[-1])


def test_memory_does_not_grow_with_the_batch_sizes_seen(tmp_path, monkeypatch):
    engine = engine_for(models.converted(tmp_path, "qwen3", dtype="f16", **WIDE), monkeypatch, True)
    runs, reserved = [run(6, (0,) * rows, 2) for rows in range(1, 2 * decoding.MOST_GRAPHS)], []
    for _ in range(6):
        decoded(engine, runs)
        reserved.append(torch.cuda.memory_reserved())
    assert len(engine._steps) == decoding.MOST_GRAPHS
    assert reserved[-1] <= reserved[2]


def frozen_cache_position():
    """Injects the bug of a graph that captured the cache length as a constant."""
    from llmconv.targets.deepspeed.decode_attention import DecodeAttention

    DecodeAttention.seek = lambda attention, cache_position: None


def test_the_device_check_runs_the_graphs(tmp_path, monkeypatch):
    monkeypatch.delenv(decoding.SWITCH, raising=False)
    source = tiny.save(tmp_path / "source", "mistral", **WIDE)
    check = functools.partial(llmconv.to_deepspeed, source, mp=1, dtype="f16", check="device")
    report = check(output=tmp_path / "right")
    assert report.verdict == "pass" and report.runs[0].details["decoding"] == "CUDA graphs"
    monkeypatch.setattr(runtime, "observe_on_rank", functools.partial(guards.observe_without, frozen_cache_position))
    with pytest.raises(ArtifactError) as failure:
        check(output=tmp_path / "wrong")
    findings = failure.value.report.findings
    assert any(finding.check == "agreement" and "decod" in finding.message for finding in findings)

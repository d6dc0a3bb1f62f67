"""Tests the rank files against the output of AWS's sharder, and the fixes for cases that the sharder gets wrong."""

import hashlib
import json
import weakref
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import llmconv
from llmconv.convert import streaming
from llmconv.policies.model import Lazy
from llmconv.release.verify import verify
from llmconv.report import Place
from llmconv.source.checkpoint import Checkpoint
from llmconv.targets.nxd.sharding import _SharedReads
from tests import tiny
from tests.converting import GOLDEN, edit, messages

SHARDED = sorted(path.parent.name for path in GOLDEN.glob("nxd/*/tp2.json"))
ODD_VOCABULARIES = ("llama", "mistral", "qwen2", "qwen3")
DTYPES = {torch.bfloat16: "BF16", torch.int32: "I32"}


def ranks(report):
    folder = Path(report.artifact, "weights")
    return [load_file(folder / f"tp{rank}_sharded_checkpoint.safetensors") for rank in range(report.options.degree)]


def described(tensor):
    return [DTYPES[tensor.dtype], list(tensor.shape), hashlib.sha256(tensor.view(torch.uint8).numpy()).hexdigest()]


def rewrites(report):
    return [rewrite.name for rewrite in report.rewrites]


@pytest.mark.parametrize("degree", [2, 4])
@pytest.mark.parametrize("case", SHARDED)
def test_the_tensors_are_those_of_aws_s_sharder(case, degree, convert, monkeypatch):
    monkeypatch.setattr(streaming, "BLOCK_BYTES", 200)
    report = convert(GOLDEN / "nxd" / case, "nxd", degree, "bf16", check="none")
    golden = json.loads((GOLDEN / "nxd" / case / f"tp{degree}.json").read_text())
    assert sorted(path.name for path in Path(report.artifact, "weights").iterdir()) == sorted(golden)
    padded = {"embed_tokens.weight", "lm_head.weight"} if case in ODD_VOCABULARIES else set()
    assert ("pad-vocabulary" in rewrites(report)) == bool(padded)
    for name, expected in golden.items():
        path = Path(report.artifact, "weights", name)
        written = {key: described(tensor) for key, tensor in load_file(path).items()}
        assert written.keys() == expected.keys()
        assert {key for key in expected if written[key] != expected[key]} <= padded
        with safe_open(path, "pt") as file:
            assert file.metadata() is None
    assert verify(report.artifact).verdict == "unchecked"


@pytest.mark.parametrize(("vocab", "degree"), [(101, 4), (9, 8)])
def test_an_odd_vocabulary_gets_zero_rows_in_the_embedding_and_mean_rows_in_lm_head(
    vocab, degree, tiny_source, convert
):
    source = tiny_source("llama", vocab_size=vocab, tie_word_embeddings=True)
    report, table = convert(source, "nxd", degree, "f32", check="none"), load_file(source / "model.safetensors")
    table, size = table["model.embed_tokens.weight"], -(-vocab // degree) * degree
    embedding = torch.cat([rank["embed_tokens.weight"] for rank in ranks(report)], 1)
    head = torch.cat([rank["lm_head.weight"] for rank in ranks(report)])
    assert torch.equal(embedding, torch.cat([table, torch.zeros(size - vocab, 64)]))
    assert torch.equal(head[:vocab], table)
    torch.testing.assert_close(head[vocab:], table.mean(0).expand(size - vocab, -1))
    for name in ("config.json", "neuron_config.json"):
        config = json.loads(Path(report.artifact, name).read_text())
        assert (config["vocab_size"], config["tie_word_embeddings"]) == (size, False)


def test_the_padding_s_probability_counts_in_the_kl(tmp_path, convert):
    """With an all-zero lm_head every token is equally likely, so 3 more tokens cost exactly log(104 / 101)."""
    source = edit(tiny.save(tmp_path / "flat", "llama", vocab_size=101), lambda t: t["lm_head.weight"].zero_())
    report = convert(source, "nxd", 4, "f32", 32)
    assert report.precision.mean_kl == pytest.approx(torch.tensor(104 / 101).log().item(), rel=1e-3)
    assert report.verdict == "warn"


@pytest.mark.parametrize(
    ("family", "settings", "degree", "cure"),
    [
        ("llama", {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}, 2, "repeat-kv"),
        ("qwen2", {"hidden_size": 96, "num_attention_heads": 12, "num_key_value_heads": 6}, 4, "repeat-kv"),
        ("llama", {"mlp_bias": True, "attention_bias": True, "intermediate_size": 41}, 4, "pad-mlp-bias"),
        ("mixtral", {"intermediate_size": 44}, 8, "pad-experts"),
        ("llama", {"vocab_size": 4099}, 2, "pad-vocabulary"),
    ],
)
def test_each_sharding_fix_is_exact_and_reported(family, settings, degree, cure, tiny_source, convert):
    report = convert(tiny_source(family, **{"vocab_size": 72} | settings), "nxd", degree, "f32", 32)
    assert report.verdict == "pass", messages(report)
    assert rewrites(report)[-1] == cure


@pytest.mark.parametrize("key", ["lm_head.weight", "model.layers.1.mlp.down_proj.weight"])
def test_a_value_that_overflows_f16_is_refused_even_in_a_padded_shard(key, tmp_path, convert):
    source = edit(tiny.save(tmp_path / "large", "llama", vocab_size=67), lambda t: t[key][-1, -1].fill_(1e6))
    with pytest.raises(llmconv.UnsupportedError) as caught:
        convert(source, "nxd", 2, "f16", check="none")
    assert caught.value.code == "cast-overflow"


def test_the_ranks_share_one_read_of_each_tensor(tiny_source, convert, monkeypatch):
    reads, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda self, key: reads.append(key) or read(self, key))
    source = tiny_source("llama", vocab_size=72)
    convert(source, "nxd", 8, "bf16", check="none")
    assert sorted(reads) == sorted(load_file(source / "model.safetensors"))


def test_a_shared_tensor_is_freed_when_two_threads_overlap_or_when_a_rank_never_reads_it():
    reads, loaded = _SharedReads(tp_size=2), []

    def share(place):
        def read():
            tensor = torch.zeros(1)
            loaded.append(weakref.ref(tensor))
            return tensor

        return reads.shared(Lazy.stored("key", (1,), torch.float32, read), place)

    unfinished, mlp = (share(Place(stage=stage, layer=0)) for stage in ("attention", "mlp"))
    head = share(Place(stage="head"))
    for lazy in (unfinished, mlp, head, mlp, head):
        lazy.load(torch.float32)
    assert [reference() for reference in loaded] == [None, None, None]

"""Tiny sources, their artifacts, and what transformers computes for them."""

import tokenizers
import torch
import transformers

import llmconv
from llmconv.targets.runtime import Run
from tests import tiny

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 40}


def converted(folder, family, mp=1, dtype="f32", **settings):
    """The artifact. Its source is `folder / "source"`."""
    source = tiny.save(folder / "source", family, **settings)
    add_tokenizer(source)
    llmconv.to_deepspeed(source, output=folder / "artifact", mp=mp, dtype=dtype, check="none")
    return folder / "artifact"


def source_of(artifact):
    """With the kernels' form of GELU, which is exact only in a gated MLP."""
    model = transformers.AutoModelForCausalLM.from_pretrained(artifact.parent / "source", attn_implementation="eager")
    for module in list(model.modules()):
        if isinstance(module, torch.nn.GELU):
            module.approximate = "tanh"
        if hasattr(module, "gate_proj") and "GELU" in type(module.act_fn).__name__:
            module.act_fn = transformers.activations.GELUActivation()
    return model


def add_tokenizer(folder):
    """Token 12 is the word `w12`."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(67)}, unk_token="w3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def batch(length, padding=(0,), seed=0):
    ids = torch.randint(3, 67, (len(padding), length), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(length) >= torch.tensor(padding)[:, None]).long()
    return ids * mask, mask


def runs():
    """A batch that grows, padding, both sides of a window of 40, and a one-token prompt after a longer one."""
    shapes = [(12, (0,), 9), (50, (0, 7, 30), 46), (43, (0, 0), 38), (3, (0,), 1)]
    return [Run(*batch(length, padding), prompt, tuple(range(length))) for length, padding, prompt in shapes]


@torch.no_grad()
def worst_error(logits, source, ids, mask):
    """Returns the largest relative error of any token, against transformers on that sequence alone and unpadded."""
    errors = []
    for found, row, keep in zip(logits.cpu(), ids, mask.bool(), strict=True):
        expected = source(row[keep][None]).logits[0]
        errors.append((found[keep] - expected).norm(dim=-1) / expected.norm(dim=-1))
    return torch.cat(errors).max().item()

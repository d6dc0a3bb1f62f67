"""Tokens a second from generate(), on DeepSpeed's kernels and in transformers. Needs one GPU of 80 GB or more.

Each shape gets random f16 weights, which are saved, converted and loaded as a user's would be.

    python benchmarks/decode_speed.py [--shapes gptj-6b llama-7b] [--batches 1 8] [--compiled-batches 1 8] [--profile]
"""

import argparse
import cProfile
import functools
import pstats
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import llmconv

SHAPES = {"llama-7b": transformers.LlamaConfig, "gptj-6b": transformers.GPTJConfig}  # the defaults are these sizes
PROMPT, NEW, REPEATS = 128, 128, 3


def generation(model: Any, rows: int, **settings: Any) -> Callable[..., Any]:
    ids = torch.randint(3, 32000, (rows, PROMPT), generator=torch.Generator().manual_seed(0)).cuda()
    settings |= {"max_new_tokens": NEW, "min_new_tokens": NEW, "do_sample": False, "pad_token_id": 0}
    return functools.partial(model.generate, ids, attention_mask=torch.ones_like(ids), **settings)


def rate(generate: Callable[..., Any], warm_ups: int = 1) -> float:
    """New tokens in all rows over the median time of a whole call, prompt included."""
    seconds = []
    for _ in range(warm_ups + REPEATS):
        start = time.perf_counter()
        tokens = generate().cpu()[:, PROMPT:].numel()
        seconds.append(time.perf_counter() - start)
    return tokens / statistics.median(seconds[warm_ups:])


@torch.no_grad()
def distance(ours: Any, theirs: Any) -> float:
    """Relative L2 between the logits of our decoding steps and transformers' on the same tokens."""
    found = generation(ours, 2)(return_dict_in_generate=True, output_logits=True)
    expected = theirs(found.sequences[:, :-1]).logits[:, PROMPT - 1 :].float()
    return float((torch.stack(found.logits, 1) - expected).norm() / expected.norm())


def build(shape: str) -> tuple[Any, Any]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        theirs = transformers.AutoModelForCausalLM.from_config(SHAPES[shape](), dtype=torch.float16).eval()
    with tempfile.TemporaryDirectory() as name:
        source, artifact = Path(name, "source"), Path(name, "artifact")
        theirs.save_pretrained(source)
        llmconv.to_deepspeed(source, output=artifact, dtype="f16", check="none")
        return llmconv.load(artifact), theirs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--compiled-batches", nargs="*", type=int, default=[1, 8], help="each takes a minute")
    parser.add_argument("--profile", action="store_true", help="also show where our loop spends the host's time")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    sources = {}
    for shape in arguments.shapes:
        ours, theirs = build(shape)
        sources[shape] = theirs
        print(f"{shape}: logits differ by {distance(ours, theirs):.1e}; attention {theirs.config._attn_implementation}")
        for rows in arguments.batches:
            fast, default = rate(generation(ours, rows)), rate(generation(theirs, rows))
            print(f"{shape} batch {rows}: llmconv {fast:.0f}, transformers {default:.1f} ({fast / default:.2f} times)")
        if arguments.profile:
            with cProfile.Profile() as profile:
                generation(ours, 1)()
            pstats.Stats(profile).sort_stats("tottime").print_stats(12)
        del ours
    for shape, theirs in sources.items():
        for rows in arguments.compiled_batches:
            compiled = rate(generation(theirs, rows, cache_implementation="static"), warm_ups=2)
            print(f"{shape} batch {rows}: transformers with a static cache, compiled {compiled:.0f}")
        torch.compiler.reset()


if __name__ == "__main__":
    main()

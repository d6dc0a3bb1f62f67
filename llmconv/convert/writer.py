"""Writes a plan to a folder, a few files at a time, and hashes each file as it is written."""

import json
import shutil
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

import safetensors.torch
import torch

from llmconv.convert.plan import Plan, WeightFile
from llmconv.convert.sink import Sink
from llmconv.convert.streaming import write_one, write_ranks
from llmconv.numerics import share_torch_threads
from llmconv.release.manifest import FileDigest
from llmconv.source.checkpoint import Checkpoint
from llmconv.source.page_cache import is_too_large_to_cache
from llmconv.system import progress
from llmconv.system.buffers import reuse_buffers
from llmconv.system.threads import Pool
from llmconv.text.carry import collect_auxiliary_files

THREADS = 4
BYTES_IN_FLIGHT = 420 * 2**20  # the most output in memory at once; a larger file is written alone


def write(plan: Plan, checkpoint: Checkpoint, folder: Path, will_be_read: bool = True) -> dict[str, FileDigest]:
    """Writes the plan and the auxiliary files, and returns the digests of the weight files.

    Unless the weights `will_be_read`, they bypass the page cache.
    """
    for path, content in list_auxiliary_files(plan, checkpoint).items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Path):
            shutil.copyfile(content, folder / path)
        else:
            (folder / path).write_bytes(content)

    # If memory is tight, caching the output would evict the source.
    cached = will_be_read and not is_too_large_to_cache(checkpoint)
    threads = min(THREADS, max(2, torch.get_num_threads()))  # more threads than cores would starve the source's hasher
    digests: dict[str, FileDigest] = {}
    running: dict[Future[FileDigest], WeightFile] = {}
    with (
        progress.step("Writing", plan.size) as advance,
        share_torch_threads(min(threads, len(plan.weights))),
        reuse_buffers(),
        Pool(threads) as disk,
        Pool(threads) as pool,
    ):

        def open_sink(file: WeightFile) -> Sink:
            return Sink(folder / file.path, disk, cached)

        def wait_for_a_file() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                done = running.pop(future)
                digests[done.path] = future.result()
                advance(done.size)

        def report_progress(size: int) -> None:
            pool.stop_if_cancelled()
            advance(size)

        def write_shard(file: WeightFile) -> FileDigest:
            return write_one(file, open_sink(file), report_progress)

        digests |= write_ranks([file for file in plan.weights if file.kind == "ranks"], open_sink, pool, advance)
        shards = [file for file in plan.weights if file.kind == "shard"]
        digests |= zip((file.path for file in shards), pool.map(write_shard, shards), strict=True)
        for file in (file for file in plan.weights if file.kind not in ("shard", "ranks")):
            while running and (
                len(running) >= threads or file.size + sum(other.size for other in running.values()) > BYTES_IN_FLIGHT
            ):
                wait_for_a_file()
            running[pool.submit(_write_weights, file, open_sink(file))] = file
        while running:
            wait_for_a_file()
    return digests


def list_auxiliary_files(plan: Plan, checkpoint: Checkpoint) -> dict[str, bytes | Path]:
    """Returns all files except the weights, manifest and reports, as {path: content or file to copy}."""
    documents = {path: json.dumps(document, indent=2).encode() for path, document in plan.documents.items()}
    return {**documents, **collect_auxiliary_files(checkpoint, plan.text, plan.documents.get("config.json", {}))}


def _write_weights(file: WeightFile, sink: Sink) -> FileDigest:
    # A tied lm_head is the same object as the embedding, so torch.save stores it once. safetensors does not allow
    # shared tensors.
    loaded: dict[int, torch.Tensor] = {}
    tensors = {}
    for output in file.outputs:
        if file.kind == "safetensors" or id(output.value) not in loaded:
            loaded[id(output.value)] = output.load()
        tensors[output.name.key] = loaded[id(output.value)]
    try:
        if file.kind == "safetensors":
            sink.write(safetensors.torch.save(tensors, metadata={"format": "pt"}))
        else:
            saved = tensors if file.kind == "state-dict" else tensors[file.outputs[0].name.key]
            torch.save(saved, sink)  # type: ignore[arg-type]
    except RuntimeError as error:  # torch's zip writer reports a full disk as a failure to close its archive
        raise (sink.failure or error) from None
    return sink.finish()

"""A source that crowds the memory is kept out of the page cache, which changes no byte and no digest."""

import errno
import os
from concurrent import futures
from math import inf
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import llmconv
from llmconv.convert import sink
from llmconv.errors import MachineError
from llmconv.release.manifest import read_manifest
from llmconv.source import digests, page_cache
from tests.source.forms import opened

CONVERTERS = [llmconv.to_neuron, llmconv.to_deepspeed, llmconv.to_nxd, llmconv.to_hf]


@pytest.fixture
def crowd(monkeypatch):
    """Makes a tiny model count as a large one. Returns the list that gains each range that is dropped."""

    def start():
        dropped = []

        def advise(descriptor, offset, length, advice):
            dropped.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")), offset, length))

        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1))
        monkeypatch.setattr(os, "posix_fadvise", advise)
        monkeypatch.setattr(digests, "_CHUNK_BYTES", 4096)
        for name, size in (("BLOCK_BYTES", 1000), ("START_BYTES", 3000), ("WAIT_BYTES", 2**16)):
            monkeypatch.setattr(sink, name, size)
        return dropped

    return start


@pytest.mark.parametrize("converter", CONVERTERS)
def test_the_files_and_digests_are_those_of_a_cached_conversion(converter, tiny_source, crowd, tmp_path):
    source = tiny_source("llama", num_hidden_layers=6)
    converter(source, tmp_path / "cached", check="none")
    dropped = crowd()
    converter(source, tmp_path / "uncached", check="none")
    cached, uncached = (read_manifest(tmp_path / name) for name in ("cached", "uncached"))
    differing = {name for name, digest in cached.files.items() if uncached.files[name] != digest}
    assert differing <= {"README.md", "llmconv-report.html"} and uncached.source == cached.source
    assert llmconv.verify(tmp_path / "uncached").verdict == "unchecked"
    assert any(path.is_relative_to(tmp_path) for path, *_ in dropped)


def test_a_source_that_will_be_checked_stays_cached(tiny_source, crowd, tmp_path):
    source, dropped = tiny_source("llama", num_hidden_layers=6), crowd()
    assert llmconv.to_neuron(source, tmp_path / "artifact", check="emulator").verdict == "pass"
    assert dropped and not any(path.is_relative_to(source) for path, *_ in dropped)


def test_a_tensor_is_dropped_only_after_it_is_hashed_and_later_ones_are_read(tiny_source, crowd):
    checkpoint, dropped = opened(tiny_source("llama", num_hidden_layers=6)), crowd()
    keys = sorted(checkpoint.tensors, key=lambda key: checkpoint.tensors[key].layout.start)
    first, last = (checkpoint.tensors[keys[end]] for end in (0, -1))
    with digests.hasher() as hasher:
        with page_cache.read_once(checkpoint):
            checkpoint.read(keys[0])
            digest = hasher.sha256(first.path)
            with pytest.raises(futures.TimeoutError):  # it waits for the reader
                digest.result(0.1)
            assert hasher.has_yet_to_read(first.path, first.stamp.size) and not dropped
            hasher.allowance = inf
            digest.result()
            for key in keys[1:]:
                checkpoint.read(key)
        ranges = [(each.path, each.layout.start, each.layout.nbytes) for each in (first, last)]
        assert dropped.count(ranges[0]) == 1 and ranges[1] not in dropped


@pytest.mark.parametrize("converter", CONVERTERS)
def test_a_disk_that_fills_while_it_is_waited_for_is_the_machines_fault(
    converter, tiny_source, crowd, tmp_path, monkeypatch
):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    crowd()
    monkeypatch.setattr(sink, "WAIT_BYTES", 3000)
    monkeypatch.setattr(os, "fdatasync", full)
    with pytest.raises(MachineError, match="space"):
        converter(tiny_source("llama"), tmp_path / "artifact", check="none")
    assert not list(tmp_path.glob("*artifact*"))

"""A source that crowds the memory is kept out of the page cache, which changes no byte and no digest."""

import errno
import os
import sys
import threading
from concurrent import futures
from math import inf
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import llmconv
from llmconv.convert import sink
from llmconv.errors import MachineError
from llmconv.release.manifest import read_manifest
from llmconv.source import digests, page_cache
from tests import tiny
from tests.source.forms import opened

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux's page cache is managed")

CONVERTERS = [llmconv.to_neuron, llmconv.to_deepspeed, llmconv.to_nxd, llmconv.to_hf]


@pytest.fixture
def crowd(monkeypatch):
    """Makes a tiny model count as too large for memory. Returns a list that records each evicted range."""

    def start(available=1):
        dropped = []

        def advise(descriptor, offset, length, advice):
            dropped.append((Path(os.readlink(f"/proc/self/fd/{descriptor}")), offset, length))

        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=available))
        monkeypatch.setattr(os, "posix_fadvise", advise)
        monkeypatch.setattr(digests, "_CHUNK_BYTES", 4096)
        monkeypatch.setattr(sink, "BLOCK_BYTES", sink.PAGE_BYTES)
        return dropped

    return start


@pytest.fixture
def direct_writes(monkeypatch):
    """Returns a list that records the offset of each write that asks to bypass the page cache."""
    offsets, write_at = [], sink._write_at

    def watched(path, offset, data, direct):
        if direct:
            offsets.append(offset)
            assert offset % 4096 == len(data) % 4096 == np.frombuffer(data, np.uint8).ctypes.data % 4096 == 0
        write_at(path, offset, data, direct)

    monkeypatch.setattr(sink, "_write_at", watched)
    return offsets


@pytest.mark.parametrize("converter", CONVERTERS)
def test_the_files_and_digests_are_those_of_a_cached_conversion(converter, tiny_source, crowd, direct_writes, tmp_path):
    source = tiny_source("llama", num_hidden_layers=6)
    converter(source, tmp_path / "cached", check="none")
    assert not direct_writes  # no file fills a block
    crowd()
    converter(source, tmp_path / "uncached", check="none")
    cached, uncached = (read_manifest(tmp_path / name) for name in ("cached", "uncached"))
    differing = {name for name, digest in cached.files.items() if uncached.files[name] != digest}
    assert differing <= {"README.md", "llmconv-report.html"} and uncached.source == cached.source
    assert llmconv.verify(tmp_path / "uncached").verdict == "unchecked"
    assert direct_writes


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_most_of_an_unchecked_source_is_dropped_stacked_experts_too(family, crowd, tmp_path, monkeypatch):
    source = tmp_path / "source"
    tiny.build(family, num_hidden_layers=12).save_pretrained(source, save_original_format=False)
    dropped = crowd()
    monkeypatch.setattr(digests.Hasher, "has_yet_to_read", lambda *args: False)
    llmconv.to_nxd(source, tmp_path / "artifact", check="none")
    ranges = {(offset, length) for path, offset, length in dropped if path.is_relative_to(source)}
    assert sum(length for _, length in ranges) > 0.75 * (source / "model.safetensors").stat().st_size


def test_a_file_system_that_refuses_advice_and_direct_io_is_written_all_the_same(
    tiny_source, crowd, direct_writes, tmp_path, monkeypatch
):
    def refuse(*args):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    def open_without_direct_io(path, flags, *args, open_file=os.open, **keywords):
        return refuse() if flags & os.O_DIRECT else open_file(path, flags, *args, **keywords)

    crowd()
    monkeypatch.setattr(os, "posix_fadvise", refuse)
    monkeypatch.setattr(os, "open", open_without_direct_io)
    source = tiny_source("llama", num_hidden_layers=6)
    llmconv.to_neuron(source, tmp_path / "artifact", check="none")
    assert direct_writes and llmconv.check(tmp_path / "artifact", check="emulator").verdict == "pass"


def test_short_writes_are_continued(tiny_source, tmp_path, monkeypatch):
    write = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda descriptor, data, offset: write(descriptor, data[:1000], offset))
    llmconv.to_hf(tiny_source("llama"), tmp_path / "artifact", check="none")
    assert llmconv.verify(tmp_path / "artifact").verdict == "unchecked"


def test_an_artifact_that_will_be_checked_is_cached_if_it_fits(tiny_source, direct_writes, tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "BLOCK_BYTES", sink.PAGE_BYTES)
    llmconv.to_neuron(tiny_source("llama"), tmp_path / "checked", check="emulator")
    assert not direct_writes
    llmconv.to_neuron(tiny_source("llama"), tmp_path / "unchecked", check="none")
    assert direct_writes


def test_no_tensor_is_dropped_ahead_of_the_hasher(tiny_source, crowd, monkeypatch):
    checkpoint, dropped, resume = opened(tiny_source("llama", num_hidden_layers=6)), crowd(), threading.Event()
    monkeypatch.setattr(digests.Hasher, "_hash", lambda *args: resume.wait())
    with digests.hasher() as hasher, page_cache.evict_while_writing(checkpoint, False):
        hasher.sha256(next(iter(checkpoint.tensors.values())).path)
        try:
            for key in checkpoint.tensors:
                checkpoint.read(key)
        finally:
            resume.set()
    assert not dropped


def test_a_source_that_fits_beside_its_artifact_stays_cached(tiny_source, crowd, direct_writes, tmp_path):
    source = tiny_source("llama", num_hidden_layers=6)
    dropped = crowd(available=3 * (source / "model.safetensors").stat().st_size)
    assert llmconv.to_neuron(source, tmp_path / "artifact", check="emulator").verdict == "pass"
    assert direct_writes and not dropped


@pytest.mark.parametrize("converter", CONVERTERS)
def test_each_pass_of_the_checks_drops_the_source_and_the_artifact(
    converter, tiny_source, crowd, tmp_path, monkeypatch
):
    source, check = tiny_source("llama", num_hidden_layers=12), "auto" if converter is llmconv.to_hf else "emulator"
    size, dropped = (source / "model.safetensors").stat().st_size, crowd()
    monkeypatch.setattr(digests.Hasher, "has_yet_to_read", lambda *args: False)
    assert converter(source, tmp_path / "artifact", check=check).verdict == "pass"
    from_source = sum(length for path, _, length in dropped if path.is_relative_to(source))
    from_artifact = sum(length for _, _, length in dropped) - from_source
    assert from_source > 2.2 * size and from_artifact > 1.5 * size  # writing, comparing tensors, and running layers


def test_a_tensor_is_dropped_only_after_it_is_hashed_and_later_ones_are_read(tiny_source, crowd):
    checkpoint, dropped = opened(tiny_source("llama", num_hidden_layers=6)), crowd()
    keys = sorted(checkpoint.tensors, key=lambda key: checkpoint.tensors[key].layout.start)
    first, last = (checkpoint.tensors[keys[end]] for end in (0, -1))
    with digests.hasher() as hasher:
        with page_cache.evict_while_writing(checkpoint, False):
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
def test_a_disk_that_fills_is_a_machine_error(converter, tiny_source, crowd, tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    crowd()
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(MachineError) as raised:
        converter(tiny_source("llama"), tmp_path / "artifact", check="none")
    assert raised.value.code == "no-space"
    assert not list(tmp_path.glob("*artifact*"))

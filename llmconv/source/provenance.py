"""The SHA-256 of each source file, taken while other work goes on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from llmconv.report import SourceIdentity
from llmconv.source.checkpoint import Checkpoint
from llmconv.source.digests import Hasher, hasher


@contextmanager
def hashing(checkpoint: Checkpoint) -> Iterator[Callable[[], SourceIdentity]]:
    """Starts hashing, and yields the function that waits for the source's identity, with its digests."""
    with hasher() as thread:
        digests = _start(thread, checkpoint.folder, checkpoint.files(), checkpoint.listed_sha256)
        adapter = checkpoint.adapter.location if checkpoint.adapter else None
        adapter_digests = _start(thread, adapter.folder, checkpoint.files(), adapter.sha256) if adapter else dict
        tokenizer = checkpoint.tokenizer_files
        tokenizer_digests = _start(thread, tokenizer.folder, tokenizer.paths.values(), {}) if tokenizer.origin else dict

        def identity() -> SourceIdentity:
            found = checkpoint.identity.model_copy(update={"sha256": digests()})
            if found.adapter:
                found.adapter = found.adapter.model_copy(update={"sha256": adapter_digests()})
            if found.tokenizer:
                found.tokenizer = found.tokenizer.model_copy(update={"sha256": tokenizer_digests()})
            checkpoint.check_unchanged()
            return found

        yield identity


def _start(
    thread: Hasher, folder: Path, paths: Iterable[Path], listed: Mapping[str, str]
) -> Callable[[], dict[str, str]]:
    """Hashes those of the paths that lie in `folder`, except where the Hub has `listed` the digest."""
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder))
    tasks = {name: thread.sha256(folder / name) for name in names if name not in listed}
    return lambda: {name: listed.get(name) or tasks[name].result() for name in names}

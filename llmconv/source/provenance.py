"""The SHA-256 of each source file, taken while other work goes on."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from llmconv.report import SourceIdentity
from llmconv.source.checkpoint import Checkpoint
from llmconv.source.files import reading
from llmconv.threads import Pool

_CHUNK_BYTES = 4 * 2**20  # with smaller reads, the thread would spend its time waiting for the GIL


@contextmanager
def hashing(checkpoint: Checkpoint) -> Iterator[Callable[[], SourceIdentity]]:
    """Starts hashing, and yields the function that waits for the identity with its digests. Leaving the block stops it.

    One thread outruns the writer, which then finds each file in the page cache.
    """
    with Pool(1) as pool:
        digests = _start(pool, checkpoint.folder, checkpoint.files(), checkpoint.listed_sha256)

        def identity() -> SourceIdentity:
            found = checkpoint.identity.model_copy(update={"sha256": digests()})
            checkpoint.check_unchanged()
            return found

        yield identity


def _start(pool: Pool, folder: Path, paths: Iterable[Path], listed: Mapping[str, str]) -> Callable[[], dict[str, str]]:
    """Hashes those of the paths that lie in `folder`, except where the Hub has `listed` the digest."""
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder))
    tasks = {name: pool.submit(_sha256, folder / name, pool) for name in names if name not in listed}
    return lambda: {name: listed.get(name) or tasks[name].result() for name in names}


def _sha256(path: Path, pool: Pool) -> str:
    digest, buffer = hashlib.sha256(), memoryview(bytearray(_CHUNK_BYTES))
    with reading(path) as file:
        while size := file.readinto(buffer):  # type: ignore[attr-defined]
            pool.stop_if_cancelled()
            digest.update(buffer[:size])
    return digest.hexdigest()

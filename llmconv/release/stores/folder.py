"""An artifact in a local folder."""

from pathlib import Path

from llmconv.errors import InputError, machine_faults
from llmconv.release.manifest import chunks_of, is_bookkeeping, list_files
from llmconv.release.stores.base import Chunks, Store


class FolderStore(Store):
    """A folder to read from. Writing to one is `Staging`'s job."""

    folder: Path

    def __init__(self, folder: Path, location: str | None = None) -> None:
        self.folder, self.location = folder, location or str(folder)
        if not folder.is_dir():
            raise InputError("no-artifact", f"{self.location} is not a folder. Check the path.")
        self.sizes = {name: size for name, size in list_files(folder).items() if not is_bookkeeping(name)}
        self._stamps = {name: _stamp(folder / name) for name in self.sizes}

    def chunks(self, name: str) -> Chunks:
        with machine_faults(), (self.folder / name).open("rb") as stream:
            yield from chunks_of(stream)

    def was_written_to(self, name: str) -> bool:
        return _stamp(self.folder / name) != self._stamps[name]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """Moves with any write, even one that is undone or that sets the modification time back."""
    if not path.exists():
        return None
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

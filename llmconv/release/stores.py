"""The remote places that hold artifacts. The store's own library moves the bytes."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

from llmconv import progress
from llmconv.errors import InputError, LlmconvError, MachineError
from llmconv.release.manifest import MANIFEST, REPORT, FileDigest, Manifest, digest_stream

THREADS = 4


class Upload(NamedTuple):
    """An artifact that was verified, and is ready to be sent."""

    folder: Path
    manifest: Manifest
    manifest_bytes: bytes
    confirm: Callable[[], None]  # raises if the folder's files have changed since they were verified


class Store(Protocol):
    """A remote place that holds one artifact, or nothing yet."""

    sizes: dict[str, int]  # what it held when it was opened, by POSIX relative path

    def open(self, name: str) -> BinaryIO: ...

    def digest(self, name: str) -> FileDigest: ...

    def upload(self, upload: Upload, stale: set[str]) -> None:
        """Write an artifact and delete the `stale` files. The manifest is never there without the rest."""


def local_folder(location: str) -> Path | None:
    """The folder that a path or a file:// URL names, or None for a remote location."""
    path = location.removeprefix("file://")
    return None if "://" in path else Path(path)


@contextmanager
def connect(url: str, public: bool | None = None) -> Iterator[Store]:
    """Opens a remote store. `public` is the visibility that a Hub repository must have, or None for any."""
    try:
        yield HubStore(url, public) if url.startswith("hf://") else FsspecStore(url)
    except LlmconvError:
        raise
    except Exception as error:  # each store's library has exceptions of its own, with no common base
        cause = " ".join(str(error.__cause__ if type(error) is RuntimeError and error.__cause__ else error).split())
        raise MachineError(
            "store-failed",
            f"{url}: {cause.rstrip('.') or type(error).__name__}. "
            "Check the address, the credentials and the network, then run the command again.",
        ) from error


class FsspecStore:
    """A prefix in any store that fsspec reaches."""

    def __init__(self, url: str) -> None:
        import fsspec

        protocol = url.partition("://")[0].rpartition("::")[2]
        if protocol not in fsspec.available_protocols():
            raise InputError("bad-location", f"{url} names no known store. Use a folder, hf:// or an fsspec URL.")
        try:
            self._fs, root = fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False)
        except ImportError as error:
            raise MachineError("store-missing", f"{url} needs a package that is not installed. {error}") from None
        self._root = root.rstrip("/")
        if not self._root:
            raise InputError("bad-location", f"{url} names no bucket or folder. Add one.")
        self.sizes = self._list()

    def open(self, name: str) -> BinaryIO:
        return self._fs.open(f"{self._root}/{name}", "rb")

    def digest(self, name: str) -> FileDigest:
        with self.open(name) as stream:
            return digest_stream(stream)

    def upload(self, upload: Upload, stale: set[str]) -> None:
        files = upload.manifest.files
        for name in [MANIFEST, *stale] if MANIFEST in self.sizes else []:
            self._fs.rm_file(f"{self._root}/{name}")
        with progress.step("Uploading", sum(file.size for file in files.values())) as advance:

            def put(name: str) -> None:
                self._fs.put_file(str(upload.folder / name), f"{self._root}/{name}")
                advance(files[name].size)

            put(REPORT)  # first, since it tells an unfinished upload from someone else's files
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(put, sorted(files.keys() - {REPORT})))
        upload.confirm()
        arrived = self._list()
        if MANIFEST in arrived or any(arrived.get(name) != file.size for name, file in files.items()):
            raise MachineError(
                "upload-disturbed",
                f"{self._fs.unstrip_protocol(self._root)} does not hold what was uploaded. "
                "Make sure that nothing else writes there, then publish again.",
            )
        self._fs.pipe_file(f"{self._root}/{MANIFEST}", upload.manifest_bytes)

    def _list(self) -> dict[str, int]:
        found = self._fs.find(self._root, detail=True)
        # A key that ends in a slash is a console's stand-in for a folder.
        return {path.removeprefix(f"{self._root}/"): info["size"] for path, info in found.items() if path[-1] != "/"}


class HubStore:
    """One revision of a model repository: its newest, when it was opened."""

    def __init__(self, url: str, public: bool | None) -> None:
        from huggingface_hub import HfApi, HfFileSystem, ModelInfo
        from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

        self._api, self._fs = HfApi(), HfFileSystem(skip_instance_cache=True)
        self._repo, self._public = url.removeprefix("hf://").rstrip("/"), public
        bad_name = InputError("bad-location", f"{url} is not the name of a Hub repository. Write hf://org/name.")
        if self._repo.count("/") != 1:
            raise bad_name
        try:
            self._info: ModelInfo | None = self._api.model_info(self._repo, files_metadata=True)
        except HFValidationError:
            raise bad_name from None
        except GatedRepoError:
            raise
        except RepositoryNotFoundError:
            self._info = None
        if self._info and public is not None and public == bool(self._info.private):
            now, advice = ("private", "Leave out") if public else ("public", "Pass")
            raise InputError(
                "visibility", f"{url} exists and is {now}. {advice} --public, or change its visibility on the Hub."
            )
        self._files = {file.rfilename: file for file in self._info.siblings or []} if self._info else {}
        self._revision = self._info.sha if self._info else None
        self.sizes = {name: file.size or 0 for name, file in self._files.items()}

    def open(self, name: str) -> BinaryIO:
        return self._fs.open(f"{self._repo}/{name}", "rb", revision=self._revision, block_size=0)

    def digest(self, name: str) -> FileDigest:
        if lfs := self._files[name].lfs:  # the Hub keeps large files under their SHA-256
            return FileDigest(sha256=lfs.sha256, size=lfs.size)
        with self.open(name) as stream:
            return digest_stream(stream)

    def upload(self, upload: Upload, stale: set[str]) -> None:
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        if self._info is None:
            self._api.create_repo(self._repo, private=not self._public)
            self._revision = self._api.model_info(self._repo).sha
        additions = [CommitOperationAdd(name, upload.folder / name) for name in upload.manifest.files]
        additions.append(CommitOperationAdd(MANIFEST, upload.manifest_bytes))
        self._api.preupload_lfs_files(self._repo, additions, free_memory=False)
        upload.confirm()
        self._api.create_commit(
            self._repo,
            [*(CommitOperationDelete(name) for name in sorted(stale)), *additions],
            commit_message=f"Publish an llmconv artifact, verdict {upload.manifest.verdict}",
            parent_commit=self._revision,  # the Hub refuses the commit if another has landed since
        )
        upload.confirm()  # small files are read as the commit is sent

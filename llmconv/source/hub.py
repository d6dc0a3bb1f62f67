"""A model on the Hugging Face Hub, fetched file by file at one commit."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from llmconv import progress
from llmconv.errors import InputError, LlmconvError, MachineError
from llmconv.source.files import cause_of, quote
from llmconv.source.location import Location, list_folder

_DOWNLOADS_AT_ONCE = 4


class Repository(Location):
    def fetch(self, names: Iterable[str]) -> None:
        offered = [name for name in names if self.unlisted or name in self.names]
        wanted = [name for name in offered if not os.path.exists(self.folder / name)]
        if not wanted:
            return
        with progress.step(f"Downloading {self.label}", len(wanted)) as advance, _explained(self.label, self.commit):
            pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
            try:
                for _ in pool.map(lambda name: _download(self.label, name, self.commit), wanted):
                    advance(1)
            finally:
                pool.shutdown(wait=False, cancel_futures=True)


def open_repository(repo: str, revision: str | None) -> Repository:
    """Fetch the config alone. That fixes the commit, so a push during the run cannot mix two versions."""
    with _explained(repo, revision):
        try:
            folder = _download(repo, "config.json", revision).parent
        except errors.RemoteEntryNotFoundError:
            # The other files' names tell what it is instead.
            return Repository(repo, Path(repo), frozenset(huggingface_hub.list_repo_files(repo, revision=revision)))
    try:
        with _explained(repo, revision):
            names = frozenset(huggingface_hub.list_repo_files(repo, revision=folder.name))
    except LlmconvError as error:
        return Repository(repo, folder, list_folder(folder), folder.name, unlisted=error)
    return Repository(repo, folder, names, folder.name)


def _download(repo: str, name: str, revision: str | None) -> Path:
    return Path(huggingface_hub.hf_hub_download(repo, name, revision=revision))


@contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise InputError(
            "hub-gated",
            f"{repo} is gated. Ask for access on its page on the Hub, then sign in with `hf auth login` or HF_TOKEN.",
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(
            "hub-revision",
            f"{repo} has no revision {quote(revision or 'main')}. Give --revision a branch, tag or commit of it.",
        ) from error
    except (errors.RepositoryNotFoundError, errors.DisabledRepoError, errors.HFValidationError) as error:
        raise InputError(
            "hub-missing",
            f"{repo} is neither a folder here nor a model on the Hub. Check the spelling. "
            "If the model is private, sign in with `hf auth login` or HF_TOKEN.",
        ) from error
    except errors.RemoteEntryNotFoundError as error:
        raise InputError(
            "missing-file", f"{repo} lacks a file that the model needs: {cause_of(error)}. Try another --revision."
        ) from error
    except Exception as error:  # the client's transport, and so its exceptions, differ from version to version
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 401:
            raise InputError(
                "hub-token", f"The Hub refused access to {repo}. Sign in again with `hf auth login`, or check HF_TOKEN."
            ) from error
        if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
            raise MachineError(
                "hub-cache",
                f"Cannot write {repo} to the Hub cache: {error.strerror}. Make room, or point HF_HOME elsewhere.",
            ) from error
        raise MachineError(
            "hub-unreachable",
            f"{repo} is not a folder here, nor wholly in the cache, and the Hub cannot be reached: {cause_of(error)}. "
            "Check the network, HF_HUB_OFFLINE and HF_ENDPOINT, or give a local folder.",
        ) from error

"""What the stores that are reached over a network share."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

from llmconv.errors import LlmconvError, MachineError
from llmconv.release.stores.base import Store
from llmconv.release.stores.upload import Upload


class RemoteStore(Store):
    """A store that can also be written to."""

    access_advice = "Check the credentials, and that they may read or write there."

    @abstractmethod
    def require_destination(self, source: Store, public: bool) -> None:
        """Raises `InputError` unless `source` may be published here, with this visibility."""

    @abstractmethod
    def upload(self, upload: Upload, names: list[str], stale: set[str]) -> None:
        """Writes these files and then the last ones, and deletes the `stale`. No manifest is ever without the rest."""

    def is_denial(self, error: BaseException) -> bool:
        """Whether the store was reached, and refused access."""
        return isinstance(error, PermissionError)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Turns a failure of the store's library into an error that names this store."""
        try:
            yield
        except LlmconvError:
            raise
        except Exception as raised:  # each store's library has exceptions of its own, with no common base
            error = (type(raised) is RuntimeError and raised.__cause__) or raised
            cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
            if self.is_denial(error):
                message = f"{self.location} refused access: {cause}. {self.access_advice}"
                raise MachineError("store-denied", message) from raised
            advice = "Check the address, the credentials and the network, then run the command again."
            raise MachineError("store-failed", f"{self.location}: {cause}. {advice}") from raised

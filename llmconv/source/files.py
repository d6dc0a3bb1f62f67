"""Open a checkpoint's files, say why one cannot be opened, and notice when one changes."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from llmconv.errors import InputError, MachineError

FETCH_AGAIN = "Download or copy it again."
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


class Stamp(NamedTuple):
    """Differs once a file has been written to or replaced."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, file: BinaryIO) -> "Stamp":
        status = os.fstat(file.fileno())
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


def quote(value: object, limit: int = 160) -> str:
    """Text from a checkpoint, made short and free of control characters."""
    text = repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def some(names: Sequence[str]) -> str:
    """The first few of a list, and the number of the others."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def cause_of(error: BaseException) -> str:
    """A library's own words, on one line."""
    return quote(" ".join(str(error.__cause__ or error).split()), 400)


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Opens a file, and turns a failure into an error that names it and the next step."""
    try:
        # Opening a named pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("missing-file", f"{path} is not a regular file. {FETCH_AGAIN}")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        if error.errno in _NOT_THERE:
            cause = "is a link to a file that does not exist" if os.path.islink(path) else "does not exist"
            raise InputError("missing-file", f"{path} {cause}. {FETCH_AGAIN}") from error
        raise MachineError(
            "unreadable-file", f"Cannot read {path}: {error.strerror}. Check its permissions and its disk."
        ) from error


@contextmanager
def reading_unchanged(path: Path, stamp: Stamp) -> Iterator[BinaryIO]:
    """Opens a file as `reading` does, and refuses one that has changed since `stamp`."""
    with reading(path) as file:
        if Stamp.of(file) != stamp:
            raise InputError(
                "file-changed",
                f"{path} changed while llmconv was using it. Wait until nothing writes to it, then run again.",
            )
        yield file


def refuse_placeholder(path: Path, file: BinaryIO) -> None:
    """Refuse what a failed download leaves in place of a file."""
    start = file.read(64)
    file.seek(0)
    if not start:
        raise InputError("corrupt-file", f"{path} is empty. {FETCH_AGAIN}")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(
            "lfs-pointer", f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."
        )
    if start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(
            "corrupt-file", f"{path} is a web page, not the file that it shows. Download the raw file instead."
        )

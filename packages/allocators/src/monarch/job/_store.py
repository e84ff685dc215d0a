"""The job state file: versioned, checksummed, private to its user and replaced atomically.

Version 1 is the line `monarch-job 1 <sha256 of the rest>`, then a pickle of the job. The file
holds the job's secret, and unpickling runs code, so only the user's own file is ever read.

Threading: any thread or process; `locked` makes several of them take turns.
"""

import contextlib
import fcntl
import hashlib
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path

from monarch.job._waiting import say

_MAGIC = b"monarch-job"
_VERSION = 1
_FIX = (
    "Delete it to start a new job. The job it described may still be running: "
    "end that with your scheduler's own command."
)


class JobStateError(RuntimeError):
    """A job's saved state is damaged, from another version, or not this user's own."""


def encode(job: object) -> bytes:
    body = pickle.dumps(job, protocol=5)
    return b"%s %d %s\n%s" % (_MAGIC, _VERSION, _digest(body), body)


def decode(data: bytes, source: str) -> object:
    header, _, body = data.partition(b"\n")
    fields = header.split(b" ")
    if len(fields) < 2 or fields[0] != _MAGIC or not fields[1].isdigit():
        raise JobStateError(f"{source} is damaged, or is not a saved Monarch job. {_FIX}")
    if int(fields[1]) != _VERSION:
        raise JobStateError(
            f"{source} has format version {int(fields[1])}, and this release reads version "
            f"{_VERSION}. Upgrade monarch-mesh-allocators."
        )
    if fields[2:] != [_digest(body)]:
        raise JobStateError(f"{source} is damaged: its checksum does not match. {_FIX}")
    try:
        return pickle.loads(body)
    except Exception as error:
        raise JobStateError(
            f"{source} holds a job that cannot be loaded here ({error!r}). "
            f"Make its class importable. Or: {_FIX}"
        ) from error


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise JobStateError(
                f"{path} belongs to another user or can be written by one, and loading it would "
                "run their code. If you trust it, make it yours and run `chmod 600` on it."
            )
        return file.read()


def write(path: Path, data: bytes) -> None:
    path = Path(os.path.realpath(path))  # A link keeps pointing at the state.
    make_folder(path.parent)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def make_folder(folder: Path) -> None:
    """Make `folder` private; a `.monarch` on the way keeps its secrets out of Git."""
    for part in reversed([folder, *folder.parents]):
        if not part.is_dir():
            part.mkdir(mode=0o700, exist_ok=True)
            if part.name == ".monarch":
                (part / ".gitignore").write_text("*\n")


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold the right to decide which job `path` describes."""
    make_folder(path.parent)
    descriptor = os.open(path.with_name(f".{path.name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process that is starting the job in {path}")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError:
            pass  # Some cluster file systems have no locks; writes are atomic without them.
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may share the descriptor.
        os.close(descriptor)


def _digest(body: bytes) -> bytes:
    return hashlib.sha256(body).hexdigest().encode()

"""Make a directory on a host match a listing, touching nothing else.

A manifest in the workspace records what sync has written. Only those entries are
ever deleted, and only while they still hold what was written. No path is reached
through a symbolic link. A file appears whole, by rename.

Threading: a `Mirror` belongs to one thread. Hosts that share a file system take
turns through a lock file.
"""

import errno
import fcntl
import glob
import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from monarch.code_sync._listing import DIRECTORY, MANIFEST, Entry, describe

_VERSION = 1


class Piece(NamedTuple):
    """Part of a file. The pieces of one file arrive together and in order."""

    name: str
    data: bytes
    last: bool


def checked(name: str) -> PurePosixPath:
    """Return `name` as a path that cannot leave the workspace."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(
            f"{name!r} lies outside the workspace. Use a relative path that has no '..' in it."
        )
    return path


class Mirror:
    """One sync of one directory, to `prefix` under the workspace `root`."""

    def __init__(self, root: Path, prefix: str, wanted: dict[str, Entry]) -> None:
        self._root = root
        self._prefix = checked(prefix)
        self._wanted = wanted
        self._partial: Path | None = None

    def prepare(self) -> tuple[list[str], list[str]]:
        """Delete what is gone and make directories and links.

        Returns the files whose contents are needed, and the names deleted.
        """
        self._root.mkdir(parents=True, exist_ok=True)
        with self._manifest() as ours:
            self._path("_").parent.mkdir(parents=True, exist_ok=True)
            deleted = [name for name in sorted(ours, reverse=True) if self._delete(name, ours)]
            needed = []
            for name, entry in self._wanted.items():
                path = self._path(name)
                present = describe(path)
                if present == entry:
                    continue
                if present is not None and DIRECTORY in (entry, present):
                    raise FileExistsError(
                        f"Cannot put a {entry.kind} at {str(path)!r}: a {present.kind} is there "
                        "that holds more than sync wrote. Move it away and sync again."
                    )
                if entry == DIRECTORY:
                    path.mkdir()
                elif entry.kind == "link":
                    path.unlink(missing_ok=True)
                    path.symlink_to(entry.content)
                else:
                    needed.append(name)
                    continue
                ours[name] = entry
        return needed, deleted

    def write(self, pieces: Iterable[Piece]) -> None:
        with self._manifest() as ours:
            for name, data, last in pieces:
                path = self._path(name)
                if self._partial is None:
                    self._partial = path.with_name(f".monarch-sync-{uuid.uuid4().hex}")
                mode = 0o777 if self._wanted[name].kind == "executable" else 0o666
                descriptor = os.open(self._partial, os.O_WRONLY | os.O_CREAT | os.O_APPEND, mode)
                with open(descriptor, "ab") as file:
                    file.write(data)
                if last:
                    # Described afresh, as the source may have changed since it was listed.
                    written = describe(self._partial)
                    self._partial.replace(path)
                    self._partial = None
                    ours[name] = written or self._wanted[name]
                    _drop_bytecode(path)

    def close(self) -> None:
        """Remove the remains of a file whose transfer was cut short."""
        if self._partial is not None:
            self._partial.unlink(missing_ok=True)

    def _path(self, name: str) -> Path:
        relative = self._prefix / checked(name)
        for parent in reversed(relative.parents[:-1]):
            if (self._root / parent).is_symlink():
                raise NotADirectoryError(
                    f"{str(self._root / parent)!r} is a symbolic link, and sync never writes "
                    "through one. Remove the link, or sync to another place."
                )
        return self._root / relative

    def _delete(self, name: str, ours: dict[str, Entry]) -> bool:
        written, wanted = ours[name], self._wanted.get(name)
        if wanted is not None and (wanted == DIRECTORY) == (written == DIRECTORY):
            return False
        try:
            path = self._path(name)
        except NotADirectoryError:
            path = None
        if path is None or describe(path) != written:
            del ours[name]  # Someone has changed it, so it is theirs now.
            return False
        if written == DIRECTORY:
            try:
                path.rmdir()
            except OSError as error:
                if error.errno != errno.ENOTEMPTY:
                    raise
                return False
        else:
            path.unlink()
            _drop_bytecode(path)
        del ours[name]
        return True

    @contextmanager
    def _manifest(self) -> Iterator[dict[str, Entry]]:
        path = self._root / MANIFEST
        lock = os.open(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError as error:
                # Some cluster file systems are mounted without locks.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            sections = _load(path)
            try:
                yield sections.setdefault(str(self._prefix), {})
            finally:
                fresh = path.with_name(f".monarch-sync-{uuid.uuid4().hex}")
                fresh.write_text(json.dumps({"version": _VERSION, "written": sections}))
                fresh.replace(path)
        finally:
            os.close(lock)


def _load(path: Path) -> dict[str, dict[str, Entry]]:
    try:
        stored = json.loads(path.read_bytes())
        if stored["version"] != _VERSION:
            raise ValueError(f"it has version {stored['version']}, and we read {_VERSION}")
        return {
            prefix: {str(checked(name)): Entry(*entry) for name, entry in entries.items()}
            for prefix, entries in stored["written"].items()
        }
    except FileNotFoundError:
        return {}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RuntimeError(
            f"Cannot read the sync manifest {str(path)!r} ({error}). Delete it to start afresh; "
            "files from earlier syncs will then never be deleted."
        ) from None


def _drop_bytecode(source: Path) -> None:
    """Python trusts bytecode whose source has the same size and the same second."""
    cache = source.with_name("__pycache__")
    if source.suffix == ".py" and not cache.is_symlink():
        for compiled in cache.glob(f"{glob.escape(source.stem)}.*.pyc"):
            compiled.unlink(missing_ok=True)
        with suppress(OSError):
            cache.rmdir()

"""List a directory as git sees it, with a digest of each file.

Threading: plain functions that block on the disk.
"""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

MANIFEST = ".monarch-sync.json"

# `.monarch` holds job state, secrets included.
_NEVER = {".git", ".hg", ".monarch", "__pycache__", MANIFEST, f"{MANIFEST}.lock"}


class Entry(NamedTuple):
    """What stands at a path. Equal entries need no transfer."""

    kind: str  # "file", "executable", "link", "directory" or "other"
    content: str = ""  # a file's SHA-256, or a link's target


DIRECTORY = Entry("directory")

_Rules = list[tuple[Path, Any]]


def describe(path: Path) -> Entry | None:
    """Describe `path` without following it, if it exists."""
    try:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            return Entry("link", os.readlink(path))
        if not stat.S_ISREG(mode):
            return DIRECTORY if stat.S_ISDIR(mode) else Entry("other")
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Entry("executable" if mode & stat.S_IXUSR else "file", digest)


def listing(root: Path) -> dict[str, Entry]:
    """Map each path under `root` that no `.gitignore` excludes to its entry, parents first."""
    root = root.expanduser().resolve()
    if not root.is_dir():
        raise NotADirectoryError(f"Cannot sync {str(root)!r}: it is not a directory.")
    return {
        path.relative_to(root).as_posix(): entry for path, entry in _walk(root, _inherited(root))
    }


def _rules(base: Path, file: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    if not file.is_file():
        return []
    lines = file.read_text("utf-8-sig", "surrogateescape").splitlines()
    valid = []
    for line in lines:
        try:
            GitIgnoreSpec.from_lines([line])
        except ValueError:
            continue  # git, too, passes over a pattern it cannot read.
        valid.append(line)
    return [(base, GitIgnoreSpec.from_lines(valid))]


def _inherited(root: Path) -> _Rules:
    """Return the rules that reach `root` from higher in its repository."""
    top = next((d for d in (root, *root.parents) if (d / ".git").exists()), None)
    if top is None:
        return []
    rules = _rules(top, top / ".git/info/exclude")
    for directory in reversed(root.parents):
        if directory.is_relative_to(top):
            rules += _rules(directory, directory / ".gitignore")
    # Naming an ignored directory overrides the rules that would hide all of it.
    return [] if root != top and _ignored(root, True, rules) else rules


def _ignored(path: Path, is_directory: bool, rules: _Rules) -> bool:
    for base, spec in reversed(rules):
        name = path.relative_to(base).as_posix() + "/" * is_directory
        if (verdict := spec.check_file(name).include) is not None:
            return bool(verdict)
    return False


def _walk(directory: Path, rules: _Rules) -> Iterator[tuple[Path, Entry]]:
    rules = rules + _rules(directory, directory / ".gitignore")
    for path in sorted(directory.iterdir()):
        is_directory = path.is_dir() and not path.is_symlink()
        if path.name in _NEVER or _ignored(path, is_directory, rules):
            continue
        if is_directory and (path / f"{MANIFEST}.lock").exists():
            continue  # A mirror inside its own source would grow with each sync.
        entry = describe(path)
        if entry is not None and entry.kind != "other":
            yield path, entry
        if is_directory:
            yield from _walk(path, rules)

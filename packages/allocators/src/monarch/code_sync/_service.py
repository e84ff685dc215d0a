"""The actor that receives a sync, and reloads modules, in one proc. It has its own thread."""

from pathlib import Path

from monarch.actor import Actor, endpoint
from monarch.code_sync import _reload
from monarch.code_sync._listing import Entry
from monarch.code_sync._mirror import Mirror, Piece
from monarch.code_sync._workspace import RemoteWorkspace, WorkspaceLocation


class Receiver(Actor):
    _root: Path
    _mirror: Mirror | None = None

    @endpoint
    def locate(self, location: WorkspaceLocation | RemoteWorkspace) -> Path:
        self._root = location.resolve()
        return self._root

    @endpoint
    def prepare(self, prefix: str, wanted: dict[str, Entry]) -> tuple[list[str], list[str]]:
        self._mirror = Mirror(self._root, prefix, wanted)
        return self._mirror.prepare()

    @endpoint
    def write(self, pieces: list[Piece]) -> None:
        assert self._mirror is not None, "prepare comes first"
        self._mirror.write(pieces)

    @endpoint
    def note_modules(self) -> None:
        _reload.note_modules()

    @endpoint
    def reload_changed(self) -> list[str]:
        return _reload.reload_changed()

    def __cleanup__(self, error: Exception | None) -> None:
        if self._mirror is not None:
            self._mirror.close()

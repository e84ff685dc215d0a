"""The life of a job: start it or find it again, connect to it, save it, end it.

Threading: use a job from one thread at a time. Processes that share a state file take turns.
"""

from __future__ import annotations

import contextlib
import glob
import os
import uuid
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from monarch.job import _store
from monarch.job._store import JobStateError
from monarch.job._waiting import say, unwinding_on_sigterm

if TYPE_CHECKING:
    from monarch.actor import HostMesh

DEFAULT_STATE_PATH = ".monarch/job_state.pkl"
BATCH_FLAG = "MONARCH_BATCH_JOB"
BATCH_STATE = "MONARCH_BATCH_STATE"

OnMismatch = Literal["keep", "kill", "error"]


class JobState:
    """A job's host meshes: `state.trainers`, `state["trainers"]`, or all of `state.meshes`."""

    def __init__(self, hosts: Mapping[str, HostMesh]) -> None:
        self._hosts = dict(hosts)

    @property
    def meshes(self) -> dict[str, HostMesh]:
        return dict(self._hosts)

    def __getattr__(self, name: str) -> HostMesh:
        hosts: dict[str, HostMesh] = self.__dict__.get("_hosts", {})
        if name not in hosts:
            raise AttributeError(
                f"{name!r} is not a valid host mesh name. This job has: {', '.join(hosts)}."
            )
        return hosts[name]

    def __getitem__(self, name: str) -> HostMesh:
        try:
            return self.__getattr__(name)
        except AttributeError as error:
            raise KeyError(*error.args) from None

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._hosts]

    def __repr__(self) -> str:
        return f"JobState({', '.join(self._hosts)})"


class JobTrait(ABC):
    """Named groups of hosts, described first and started by `state` or `apply`.

    A subclass supplies `_create`, `_state`, `can_run` and `_kill`. Its attributes are pickled
    into the state file, except those named in `_unsaved`.
    """

    _unsaved: tuple[str, ...] = ("_starting", "_joined")
    _apply_id: str | None = None
    _applied = False
    _found: JobTrait | None = None  # The saved job that this one reconnected to.
    _starting = False  # This process applied the job and has yet to reach its hosts.
    _joined = False  # This process is the job's own batch script.

    @abstractmethod
    def _create(self, client_script: str | None) -> None:
        """Ask for the hosts. On failure, release whatever was granted and raise."""

    @abstractmethod
    def _state(self) -> JobState:
        """Wait for the hosts and connect to them."""

    @abstractmethod
    def can_run(self, spec: JobTrait) -> bool:
        """Whether this applied job is still running and offers what `spec` asks for."""

    @abstractmethod
    def _kill(self) -> None:
        """Release the hosts. The job may have ended already."""

    def _alive(self) -> bool:
        """Whether the applied job still holds, or is queued for, any host."""
        return True

    def _join(self) -> None:  # noqa: B027
        """Inside a batch job, learn what was unknown when the job was saved."""

    @property
    def active(self) -> bool:
        """Whether the job was applied and not killed since. `alive` asks the scheduler."""
        return (self._found or self)._applied

    @property
    def apply_id(self) -> str | None:
        """A name for this start of the job; `None` while it is not active."""
        return (self._found or self)._apply_id if self.active else None

    def alive(self) -> bool:
        """Ask the scheduler whether the job still holds, or is queued for, any host."""
        return self.active and (self._found or self)._alive()

    def apply(self, client_script: str | os.PathLike[str] | None = None) -> None:
        """Ask for the hosts, unless that was done already.

        With `client_script` (batch mode), that script runs inside the job, which ends with it.
        """
        if self.active:
            return
        self._found = None
        self._apply_id = uuid.uuid4().hex
        with unwinding_on_sigterm():
            self._create(None if client_script is None else os.fspath(client_script))
        self._applied = True
        self._starting = client_script is None

    def state(
        self,
        cached_path: str | os.PathLike[str] | None = DEFAULT_STATE_PATH,
        *,
        on_mismatch: OnMismatch = "keep",
    ) -> JobState:
        """Return the job's hosts, reconnecting to the job saved in `cached_path` if it fits.

        Otherwise start the job and save it there; `None` neither looks nor saves. If the saved
        job is running but does not fit, `on_mismatch` says whether to `"keep"` it running (with
        a warning), `"kill"` it, or raise an `"error"`.
        """
        if on_mismatch not in ("keep", "kill", "error"):
            raise ValueError(f"on_mismatch must be 'keep', 'kill' or 'error', not {on_mismatch!r}.")
        if not self.active and os.environ.get(BATCH_FLAG) == "1" and BATCH_STATE in os.environ:
            self._found = job_load(os.environ[BATCH_STATE])
            self._found._applied = self._found._joined = True
            self._found._join()
        saved_in = None
        with unwinding_on_sigterm():
            try:
                if not self.active and cached_path is not None:
                    path = Path(os.path.realpath(os.path.expanduser(cached_path)))
                    with _store.locked(path):
                        self._found = self._find(path, on_mismatch)
                        if self._found is None:
                            # Saved before the wait, so that not even SIGKILL loses a queued job.
                            self.apply()
                            self.dump(path)
                            saved_in = path
                self.apply()
                state = (self._found or self)._state()
            except BaseException:
                if self._starting:
                    self._release(saved_in)
                raise
        self._starting = False
        return state

    def kill(self) -> None:
        """End the job and release its hosts. Inside its own batch script this does nothing."""
        job = self._found or self
        if job._applied and not job._joined:
            job._kill()
            job._applied = job._starting = False
            self._found = None

    def dumps(self) -> bytes:
        """Return the job as bytes for `job_loads`. They hold its secret."""
        return _store.encode(self._found or self)

    def dump(self, path: str | os.PathLike[str]) -> None:
        """Save the job for `job_load`, in a file that only this user can read."""
        _store.write(Path(path).expanduser(), self.dumps())

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in self._unsaved}

    def _release(self, saved_in: Path | None) -> None:
        try:
            _discard(self)
        except Exception as error:
            # The reason that the start failed matters more, and the file still names the job.
            say(f"could not release the job after its failed start: {error}")
        else:
            if saved_in is not None:
                saved_in.unlink(missing_ok=True)

    def _find(self, path: Path, on_mismatch: OnMismatch) -> JobTrait | None:
        """Return a saved job that fits, which `path` then holds; else leave `path` free."""
        if path.exists() and path.stat().st_size:
            saved = job_load(path)
            if saved.active and saved.can_run(self):
                return saved
            _retire(saved, path, on_mismatch)
        pattern = f"{glob.escape(path.stem)}.{'[0-9a-f]' * 32}{glob.escape(path.suffix)}"
        for aside in sorted(path.parent.glob(pattern)):
            try:
                saved = job_load(aside)
                if type(saved) is not type(self):
                    continue
                if saved.can_run(self):
                    aside.replace(path)
                    return saved
                if not saved.alive():
                    _discard(saved)
                    aside.unlink()
            except Exception as error:
                say(f"skipping the job in {aside}: {error}")
        return None


def _discard(job: JobTrait) -> None:
    with contextlib.suppress(NotImplementedError):  # It only attached, so it holds nothing.
        job.kill()


def _retire(saved: JobTrait, path: Path, on_mismatch: OnMismatch) -> None:
    if on_mismatch == "kill" or not saved.alive():
        _discard(saved)  # A job that has ended may have left files or scheduler objects.
        path.unlink()
        return
    problem = (
        f"The {type(saved).__name__} saved in {path} is still running, but it differs from the "
        "job asked for or has lost hosts."
    )
    if on_mismatch == "error":
        raise RuntimeError(
            f"{problem} End it with state(on_mismatch='kill'), or pass another cached_path."
        )
    aside = path.with_name(f"{path.stem}.{saved.apply_id}{path.suffix}")
    path.replace(aside)
    warnings.warn(
        f"{problem} It was left running: end it with monarch.job.job_load({str(aside)!r}).kill(). "
        "To replace such jobs, call state(on_mismatch='kill').",
        stacklevel=4,
    )


def job_loads(data: bytes) -> JobTrait:
    """Return the job that `JobTrait.dumps` wrote. Like unpickling, this trusts `data`."""
    return _decode(data, "The job data")


def job_load(path: str | os.PathLike[str] = DEFAULT_STATE_PATH) -> JobTrait:
    """Return the job saved in `path`."""
    return _decode(_store.read(Path(path).expanduser()), os.fspath(path))


def _decode(data: bytes, source: str) -> JobTrait:
    job = _store.decode(data, source)
    if not isinstance(job, JobTrait):
        raise JobStateError(f"{source} holds a {type(job).__name__}, which is not a job.")
    return job

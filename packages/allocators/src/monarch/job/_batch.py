"""Batch mode: the command and environment that run a client script inside its own job.

Threading: no shared state.
"""

import os
import shlex
import shutil
from pathlib import Path

from monarch.job._trait import BATCH_FLAG, BATCH_STATE, JobTrait


def script_arguments(client_script: str) -> tuple[bool, list[str]]:
    """Return whether Python runs `client_script`, and its words.

    It is a Python file, a Python file with arguments, or any other command line.
    """
    if os.path.isfile(client_script):
        words = [client_script]
    else:
        try:
            words = shlex.split(client_script)
        except ValueError:
            words = []
    if words and os.path.isfile(words[0]):
        is_python = words[0].endswith(".py") or not os.access(words[0], os.X_OK)
        return is_python, [os.path.abspath(words[0]), *words[1:]]
    if words and shutil.which(words[0]):
        return False, words
    raise FileNotFoundError(
        f"The client script {client_script!r} is neither a file in {os.getcwd()} nor a command."
    )


def batch_environment(job: JobTrait) -> dict[str, str]:
    """Save `job`, and return the variables by which its script's `state()` joins it."""
    path = Path(".monarch", "batch", f"{job._apply_id}.pkl").absolute()
    job.dump(path)
    return {BATCH_FLAG: "1", BATCH_STATE: str(path)}


def refuse_batch(job: JobTrait, client_script: str | None) -> None:
    if client_script is not None:
        raise RuntimeError(
            f"{type(job).__name__} cannot run batch-mode scripts. Run the script yourself and "
            "call state() in it, or use LocalJob or SlurmJob."
        )

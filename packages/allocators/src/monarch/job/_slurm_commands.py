"""Talk to Slurm through its commands, using only output that is the same in old and new releases.

`squeue --json` is avoided on purpose: its fields differ between releases, it needs a plugin, and
before 23.02 it ignores the job filter.

Threading: no shared state.
"""

import os
import re
import shlex
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from monarch.job._parsing import parse_hosts
from monarch.job._waiting import say

_TIMEOUT = 300.0
_GRACE = 30.0
_SUBMITTED = re.compile(r"^(?:Submitted batch job )?(\d+(?:;\S+)?)\s*$", re.M)
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"),
    *("OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "SPECIAL_EXIT", "TIMEOUT"),
}
# What an enclosing allocation must not pass on, for `srun` would read it as options.
_INHERITED = re.compile(r"SLURM_(?!CONF|JWT|CLUSTERS)|SRUN_")


class SlurmError(RuntimeError):
    """A Slurm command failed."""


@dataclass(frozen=True)
class Status:
    state: str
    nodes: list[str]
    reason: str
    name: str

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def submit(options: list[str], script: str, env: Mapping[str, str]) -> str:
    """Return the new job's id, followed by `;cluster` if Slurm names one."""
    inherited = dict(os.environ)
    if "SLURM_JOB_ID" in inherited:
        inherited = {key: value for key, value in inherited.items() if not _INHERITED.match(key)}
    try:
        output = _run(["sbatch", "--parsable", *options], script, {**inherited, **env}, _take_back)
    except SlurmError as error:
        raise RuntimeError(f"Failed to submit SLURM job: {error}") from None
    if not (found := _SUBMITTED.search(output)):
        raise RuntimeError(f"Failed to submit SLURM job: sbatch printed no job id: {output!r}")
    return found[1]


def _take_back(sbatch: subprocess.Popen[str]) -> None:
    """Cancel the job of an interrupted `sbatch`, whose request may be with Slurm already."""
    try:
        if found := _SUBMITTED.search(sbatch.communicate(timeout=_GRACE)[0]):
            cancel(found[1])
    except (subprocess.TimeoutExpired, SlurmError) as error:
        say(f"a job may have been submitted; look for it with `squeue --me`. {error}")


def status(job: str, name: str) -> Status | None:
    """Return the job's status; `None` once Slurm has forgotten it or reused its id."""
    job_id, cluster = _split(job)
    query = ["--noheader", "--states=all", f"--jobs={job_id}", "--format=%A|%T|%N|%r|%j"]
    try:
        output = _run(["squeue", *cluster, *query])
    except SlurmError as error:
        if "Invalid job id" in str(error):
            return None
        raise
    for line in output.splitlines():
        fields = line.split("|", 4)
        if len(fields) == 5 and fields[0] == job_id and name in ("", fields[4]):
            nodes = parse_hosts(fields[2]) if fields[1] == "RUNNING" else []
            return Status(fields[1], nodes, fields[3], fields[4])
    return None


def node_addresses(job: str, nodes: list[str]) -> list[str]:
    """Return each node's NodeAddr, since the name that Slurm uses need not be in DNS."""
    query = ["--noheader", "--all", "--Node", "--format=%N|%o"]
    try:
        lines = _run(["sinfo", *_split(job)[1], *query]).splitlines()
    except SlurmError:
        return nodes  # Some sites hide node information.
    known = dict(line.strip().split("|", 1) for line in lines if "|" in line)
    return [known.get(node) or node for node in nodes]


def cancel(job: str) -> None:
    job_id, cluster = _split(job)
    _run(["scancel", "--quiet", *cluster, job_id])


def split_arguments(arguments: str | Iterable[str]) -> list[str]:
    """Return `sbatch` arguments from items written as in argv or as on an `#SBATCH` line."""
    if isinstance(arguments, str):
        return shlex.split(arguments)
    words: list[str] = []
    for item in arguments:
        item = item.removeprefix("#SBATCH").strip()
        if re.fullmatch(r"""--[\w-]+=(?!(["']).*\1$)(?!.*\s--\w).*""", item, re.S):
            words.append(item)  # One option, whose value is text even if it has spaces.
        else:
            words += shlex.split(item) if item.startswith("-") else [item]
    return words


def _split(job: str) -> tuple[str, list[str]]:
    job_id, _, cluster = job.partition(";")
    return job_id, [f"--clusters={cluster}"] if cluster else []


def _run(
    command: list[str],
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    on_interrupt: Callable[[subprocess.Popen[str]], None] | None = None,
) -> str:
    if env is None:
        # The user's defaults for these commands could hide the job or ask a question.
        defaults = ("SQUEUE_", "SINFO_", "SCANCEL_")
        env = {key: value for key, value in os.environ.items() if not key.startswith(defaults)}
    try:
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            start_new_session=on_interrupt is not None,  # Ctrl-C must not lose its answer.
        )
    except FileNotFoundError:
        raise SlurmError(
            f"`{command[0]}` is not on PATH. Run this on a login node of the cluster."
        ) from None
    with process:
        try:
            output, errors = process.communicate(stdin, _TIMEOUT)
        except subprocess.TimeoutExpired:
            raise SlurmError(f"`{command[0]}` did not return in {_TIMEOUT:g} s.") from None
        except BaseException:
            if on_interrupt is not None:
                on_interrupt(process)
            raise
        finally:
            process.kill()
    if process.returncode:
        raise SlurmError(errors.strip() or f"{command[0]} exited with {process.returncode}")
    return output

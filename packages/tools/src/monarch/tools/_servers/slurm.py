"""Read and cancel a TorchX job on Slurm directly.

TorchX reads `squeue --json`. Before Slurm 23.02 that ignores the job filter, so TorchX fails or
reports, and would cancel by, another job's state.

Threading: no shared state.
"""

import os
import shutil
import subprocess
from typing import NamedTuple

_STATES = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "RESIZING", "SUSPENDED"], "PENDING"),
    **dict.fromkeys(["CANCELLED", "COMPLETING"], "CANCELLED"),
    **dict.fromkeys(["BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"], "FAILED"),
    **dict.fromkeys(["PREEMPTED", "REVOKED", "TIMEOUT"], "FAILED"),
    "RUNNING": "RUNNING",
    "COMPLETED": "SUCCEEDED",
}


class Replica(NamedTuple):
    role: str
    rank: int
    state: str
    host: str
    reason: str


def handles(scheduler: str, job_id: str) -> bool:
    return scheduler == "slurm" and job_id.isdecimal() and shutil.which("squeue") is not None


def replicas(job_id: str) -> list[Replica]:
    """Return the parts of the heterogeneous job, which TorchX names `role-rank`."""
    listing = _run("squeue", "-h", "--states=all", f"--jobs={job_id}", "--format=%i|%T|%N|%r|%j")
    found = []
    for line in listing.splitlines():
        part, state, host, reason, name = line.split("|", 4)
        role, _, rank = name.rpartition("-")
        if part.partition("+")[0] == job_id and role and rank.isdecimal():
            if state == "COMPLETING" and reason == "NonZeroExitCode":
                state = "FAILED"
            found.append(Replica(role, int(rank), _STATES.get(state, "UNKNOWN"), host, reason))
    if not any(replica.host for replica in found):
        return found
    addresses = _node_addresses()
    return [one._replace(host=addresses.get(one.host) or one.host) for one in found]


def _node_addresses() -> dict[str, str]:
    """Return each node's NodeAddr, since the name that Slurm uses need not be in DNS."""
    try:
        lines = _run("sinfo", "-h", "--all", "--Node", "--format=%N|%o").split()
    except (RuntimeError, OSError):
        return {}  # Some sites hide node information.
    return dict(line.split("|", 1) for line in lines if "|" in line)


def cancel(job_id: str) -> None:
    _run("scancel", "--quiet", job_id)


def _run(*command: str) -> str:
    defaults = ("SQUEUE_", "SINFO_", "SCANCEL_")  # The user's could hide the job.
    env = {key: value for key, value in os.environ.items() if not key.startswith(defaults)}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    if done.returncode and "Invalid job id" not in done.stderr:
        raise RuntimeError(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout

"""Jobs: hosts borrowed from a scheduler, which outlive the script and are found again by it.

Importing this module loads no scheduler's client library.
"""

from monarch.job._exec import exec_command
from monarch.job._kubernetes.job import KubernetesJob
from monarch.job._local import LocalJob
from monarch.job._parsing import parse_hosts, parse_options, read_hosts
from monarch.job._plugins import find_job, job_types
from monarch.job._process import ProcessJob
from monarch.job._ray import RayJob
from monarch.job._slurm import SlurmJob
from monarch.job._ssh import SSHJob
from monarch.job._store import JobStateError
from monarch.job._trait import DEFAULT_STATE_PATH, JobState, JobTrait, job_load, job_loads
from monarch.job._worker_job import Pending, WorkerJob

__all__ = [
    "DEFAULT_STATE_PATH",
    "JobState",
    "JobStateError",
    "JobTrait",
    "KubernetesJob",
    "LocalJob",
    "Pending",
    "ProcessJob",
    "RayJob",
    "SSHJob",
    "SlurmJob",
    "WorkerJob",
    "exec_command",
    "find_job",
    "job_load",
    "job_loads",
    "job_types",
    "parse_hosts",
    "parse_options",
    "read_hosts",
]

# Saved jobs name their class. Naming this module leaves the private ones free to move.
for _job in (KubernetesJob, LocalJob, ProcessJob, RayJob, SlurmJob, SSHJob):
    _job.__module__ = __name__

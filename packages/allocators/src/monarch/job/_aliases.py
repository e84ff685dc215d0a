"""Monarch's other import paths for jobs. Data only."""

_JOB = {"*": "monarch.job"}

ALIASES: dict[str, dict[str, str]] = {
    "monarch._src.job": _JOB,
    "monarch._src.job.job": _JOB,
    "monarch._src.job.kubernetes": {"*": "monarch.job.kubernetes"},
    "monarch._src.job.process": {"ProcessJob": "monarch.job:ProcessJob"},
    "monarch._src.job.slurm": {"SlurmJob": "monarch.job:SlurmJob"},
}

"""`monarch apply`, and finding the hosts that other commands run on."""

from __future__ import annotations

import argparse
import importlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from monarch.tools._cli import contexts, options
from monarch.tools._cli.output import note, show

if TYPE_CHECKING:
    from monarch.actor import HostMesh
    from monarch.job import JobTrait

HELP = "start a job, or find it again, and keep it for later commands"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "spec", nargs="?", metavar="MODULE.JOB", help="a job object (default: the last applied)"
    )
    add_ssh_arguments(parser, which)
    parser.add_argument(
        "--replace", action="store_true", help="kill a running job that differs from this one"
    )


def add_ssh_arguments(
    parser: argparse.ArgumentParser, which: argparse._MutuallyExclusiveGroup
) -> None:
    which.add_argument("--hosts", action="append", help="reach these by SSH: 'a,b node[01-04]'")
    which.add_argument("--hostfile", help="reach the hosts in this file by SSH")
    parser.add_argument("--python", help="the Python on the SSH hosts")
    parser.add_argument("--ssh-args", default="", help="options for ssh: --ssh-args='-i key'")
    parser.add_argument(
        "--port", type=options.port, default=22222, help="the SSH hosts' worker port; 0 for any"
    )


def ssh_job(args: argparse.Namespace) -> JobTrait | None:
    if args.hosts is None and args.hostfile is None:
        return None
    from monarch.job import SSHJob, parse_hosts, read_hosts

    hosts = parse_hosts(args.hosts) if args.hosts else read_hosts(args.hostfile)
    if not hosts:
        raise ValueError("The host list is empty. Name at least one host.")
    return SSHJob(args.python, args.ssh_args, args.port, hosts=hosts)


def _import_job(spec: str) -> JobTrait:
    from monarch.job import JobTrait

    module, _, name = spec.rpartition(":" if ":" in spec else ".")
    if not module or not name.isidentifier() or name == "py":
        raise ValueError(f"{spec!r} is not MODULE.JOB. For `job` in jobs.py, write jobs.job.")
    contexts.make_project_importable()
    if module.endswith(".py") or "/" in module:
        file = Path(module.removesuffix(".py")).expanduser().absolute()
        sys.path.insert(0, str(file.parent))
        module = file.name
    job = getattr(importlib.import_module(module), name)
    if not isinstance(job, JobTrait):
        raise TypeError(f"{spec} is a {type(job).__name__}, not a job (a monarch.job.JobTrait).")
    return job


def _recorded_spec() -> str:
    if spec := contexts.read_spec():
        return spec
    raise LookupError("No job is recorded here. Start one with: monarch apply MODULE.JOB")


def current_meshes() -> dict[str, HostMesh]:
    """Connect to the active context's job, or start its recorded spec if that has ended."""
    job = contexts.saved_job()
    if job is not None and job.active:
        try:
            return job.state(None).meshes
        except RuntimeError:
            if not contexts.read_spec() or job.alive():
                raise
    spec = _recorded_spec()
    note(f"Starting {spec}.")
    return _import_job(spec).state().meshes


def named(meshes: dict[str, HostMesh], name: str | None) -> str:
    """Check a mesh's name. None stands for the first."""
    if name is not None and name not in meshes:
        raise LookupError(f"The job has no mesh {name!r}. Choose from {list(meshes)}.")
    return name or next(iter(meshes))


def run(args: argparse.Namespace) -> int:
    job, spec = ssh_job(args), ""
    if job is None:
        spec = args.spec or _recorded_spec()
        job = _import_job(spec)
    contexts.use(contexts.active())
    meshes = job.state(on_mismatch="kill" if args.replace else "keep").meshes
    contexts.write_spec(spec)
    for mesh in meshes.values():
        mesh.initialized.get()
    job.dump(contexts.state_path(contexts.active()))  # Its module may have applied it already.
    sizes = {name: len(mesh) for name, mesh in meshes.items()}
    contexts.note_set_aside(contexts.active())
    described = ", ".join(f"{name} ({n} host{'s' * (n != 1)})" for name, n in sizes.items())
    show(args, {"context": contexts.active(), "meshes": sizes}, f"Job is ready: {described}")
    return 0

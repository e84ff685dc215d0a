"""A job that is one Slurm allocation, with a worker on each node.

Threading: as `JobTrait`.
"""

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from monarch.job import _slurm_commands as slurm
from monarch.job import _store
from monarch.job._batch import batch_environment, script_arguments
from monarch.job._trait import BATCH_STATE
from monarch.job._worker_job import (
    WORKER_MODULE,
    Pending,
    WorkerJob,
    check_port,
    python_command,
    tail,
    tcp_address,
)

_OUTAGE = 300.0  # How long a wait puts up with a controller that does not answer.


class SlurmJob(WorkerJob):
    """`meshes` maps each name to a number of nodes; nodes go to the meshes in order.

    The options from `job_name` to `qos` are `sbatch`'s, and `slurm_args` adds any others.
    `bind_to` is the address that workers listen on, by default every interface.
    """

    _unsaved = (*WorkerJob._unsaved, "_silent_since")

    _silent_since: float | None = None

    def __init__(
        self,
        meshes: Mapping[str, int] | None = None,
        python_exe: str | None = None,
        slurm_args: str | Sequence[str] = (),
        monarch_port: int = 22222,
        job_name: str = "monarch_job",
        ntasks_per_node: int = 1,
        time_limit: str | int | None = None,
        partition: str | None = None,
        log_dir: str | os.PathLike[str] | None = None,
        exclusive: bool = True,
        gpus_per_node: int | str | None = None,
        cpus_per_task: int | None = None,
        mem: str | int | None = None,
        job_start_timeout: float | None = None,
        account: str | None = None,
        qos: str | None = None,
        out_of_cluster: bool = False,
        attach_to: str | None = None,
        bind_to: str | None = None,
    ) -> None:
        super().__init__(meshes)
        if out_of_cluster or attach_to is not None:
            raise NotImplementedError(
                "SlurmJob has no gateway: out_of_cluster and attach_to are not supported. Run the "
                "script where the nodes can be reached, or inside the job with apply(script)."
            )
        if not job_name.isprintable():
            raise ValueError(f"job_name must be one line of text, not {job_name!r}.")
        self._python_exe = python_exe
        self._slurm_args = slurm.split_arguments(slurm_args)
        self._port = check_port(monarch_port)
        self._options = {
            "job-name": job_name,
            "ntasks-per-node": ntasks_per_node,
            "time": time_limit,
            "partition": partition,
            "gpus-per-node": gpus_per_node,
            "cpus-per-task": cpus_per_task,
            "mem": mem,
            "account": account,
            "qos": qos,
        }
        self._worker_cpus = cpus_per_task and cpus_per_task * ntasks_per_node
        self._log_dir = os.path.abspath(os.path.expanduser(log_dir or ".monarch/logs"))
        if "\\" in self._log_dir:
            raise ValueError(f"Slurm cannot log to a path with a backslash: {self._log_dir}")
        self._exclusive = exclusive
        self._bind_to = bind_to
        self._job: str | None = None
        self._slurm_name = ""
        self._script_state: str | None = None
        self.start_timeout = job_start_timeout

    @property
    def job_id(self) -> str | None:
        """Slurm's id for the job, once it is submitted."""
        job = self._found if isinstance(self._found, SlurmJob) else self
        return job._job and job._job.partition(";")[0]

    @property
    def log_path(self) -> str | None:
        """The file with the output of the workers and of a batch script."""
        job = self._found if isinstance(self._found, SlurmJob) else self
        return job.job_id and os.path.join(job._log_dir, f"slurm-{job.job_id}.out")

    def add_mesh(self, name: str, num_nodes: int) -> None:
        self._add(name, num_nodes)

    def _settings(self) -> object:
        return self._python_exe, self._slurm_args, self._port, self._options, self._bind_to

    def _describe(self) -> str:
        return f"SLURM job {self.job_id}"

    def _diagnose(self) -> str:
        log = tail(self.log_path) if self.log_path else ""
        return log and f"The end of {self.log_path}:\n{log}"

    def _create(self, client_script: str | None) -> None:
        self._job, self._slurm_name = None, ""
        script = self._script(client_script)
        _store.make_folder(Path(self._log_dir))
        env = {"MONARCH_SECRET": self.secret}
        if client_script is not None:
            env |= batch_environment(self)
        self._script_state = env.get(BATCH_STATE)
        try:
            self._job = slurm.submit(self._sbatch_options(list(env)), script, env)
            # Ids are reused. The name, as Slurm has it, tells this job from a later one.
            if status := slurm.status(self._job, ""):
                self._slurm_name = status.name
        except slurm.SlurmError:
            pass  # Submitted; the wait for its nodes reports a controller that stays silent.
        except BaseException:
            self._kill()
            raise

    def _sbatch_options(self, variables: list[str]) -> list[str]:
        options = [
            f"--nodes={sum(self._meshes.values())}",
            f"--output={self._log_dir.replace('%', '%%')}/slurm-%j.out",
            "--no-kill",  # A failed node is the script's to handle, and must not end the rest.
            *(f"--{key}={value}" for key, value in self._options.items() if value is not None),
        ]
        if self._exclusive and "--oversubscribe" not in self._slurm_args:
            options.append("--exclusive")
        options += self._slurm_args
        export = os.environ.get("SBATCH_EXPORT", "ALL")
        for word, following in zip(options, [*options[1:], ""], strict=True):
            if word.partition("=")[0] == "--export":
                export = word.partition("=")[2] or following
        if export.upper().split(",")[0] != "ALL":
            # Only names are listed, so the values come from the environment and stay out of argv.
            kept = [] if export.upper() in ("NONE", "NIL") else [export]
            options.append(f"--export={','.join([*kept, *variables])}")
        return options

    def _script(self, client_script: str | None) -> str:
        nodes = sum(self._meshes.values())
        srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
        srun += ["--export=ALL", "--cpu-bind=none", "--mpi=none", "--input=none"]
        if self._worker_cpus:
            srun.append(f"--cpus-per-task={self._worker_cpus}")
        address = tcp_address(self._bind_to, self._port) if self._bind_to else str(self._port)

        def step(command: str, *options: str) -> str:
            worker = python_command(self._python_exe, "-m", WORKER_MODULE, command, address)
            return shlex.join([*srun, *options, *worker])

        serve = step("serve", "--no-kill", "--kill-on-bad-exit=0", "--wait=0")
        # Serving outlives the loss of a node, so a node that cannot start must be caught first.
        lines = ["#!/bin/sh", f"{step('check')} || exit"]
        if client_script is None:
            lines.append(f"exec {serve}")
        else:
            is_python, words = script_arguments(client_script)
            lines += [
                f"env -u MONARCH_BATCH_JOB {serve} &",
                shlex.join(python_command(self._python_exe, *words) if is_python else words),
                "code=$?",
                f'rm -f "${BATCH_STATE}"',
                'exit "$code"',
            ]
        return "\n".join(lines) + "\n"

    def _join(self) -> None:
        self._job = os.environ["SLURM_JOB_ID"]

    def _status(self) -> slurm.Status | None:
        return slurm.status(self._job, self._slurm_name) if self._job else None

    def _locate(self) -> dict[str, list[str]] | Pending:
        try:
            status = self._status()
        except slurm.SlurmError as error:
            self._silent_since = self._silent_since or time.monotonic()
            if time.monotonic() - self._silent_since > _OUTAGE or "not on PATH" in str(error):
                raise
            return Pending(str(error))
        self._silent_since = None
        if status is None or self._job is None:
            raise RuntimeError(f"{self._describe()} is no longer active.")
        if status.ended:
            raise RuntimeError(
                f"{self._describe()} is no longer active: it failed with status {status.state} "
                f"({status.reason})."
            )
        if status.state != "RUNNING":
            return Pending(f"{status.state} ({status.reason})")
        if len(status.nodes) != (wanted := sum(self._meshes.values())):
            raise RuntimeError(
                f"Expected {wanted} nodes, but {self._describe()} has {len(status.nodes)}. "
                "Did a node fail, or does slurm_args set --nodes?"
            )
        hosts = slurm.node_addresses(self._job, status.nodes)
        return self._share_out(tcp_address(host, self._port) for host in hosts)

    def _alive(self) -> bool:
        status = self._status()
        return status is not None and not status.ended

    def _complete(self) -> bool:
        status = self._status()
        if status is None or status.ended:
            return False
        return status.state != "RUNNING" or len(status.nodes) == sum(self._meshes.values())

    def _kill(self) -> None:
        if self._job is not None and self._alive():
            slurm.cancel(self._job)
        if self._script_state is not None:
            Path(self._script_state).unlink(missing_ok=True)

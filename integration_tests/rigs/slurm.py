"""Slurm, with its controller on h0 and the nodes h1 and h2."""

import sysconfig

from rigs.cluster import Rig, missing, require
from rigs.install import NEW_SLURM, SLURM_PROGRAMS

_CONFIG = """\
ClusterName=test
SlurmctldHost=h0
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MpiDefault=none
MessageTimeout=60
TCPTimeout=60
BatchStartTimeout=200
UnkillableStepTimeout=400
KillWait=5
ReturnToService=2
SlurmdParameters=config_overrides
SchedulerParameters=bf_interval=1,sched_interval=1,batch_sched_delay=0
NodeName=node[1-2] NodeHostname=h[1-2] NodeAddr=h[1-2] CPUs=8 RealMemory=64000
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
"""


class Slurm(Rig):
    """The system's own Slurm: 22.05 on Debian 12. Node names are not host names, on purpose."""

    def check(self):
        require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")

    def start(self):
        folder = self.folder
        for name in ("state", "spool-node1", "spool-node2"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(self.config())
        self.env["SLURM_CONF"] = str(folder / "slurm.conf")
        self.run("mungekey", "-c", "-k", folder / "munge.key")
        files = {"key-file": "key", "socket": "sock", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
        self.daemon(self.client, "munged", "munged", "-F", "--force", *options)
        self.wait(lambda: self.works("munge", "-n", "-S", folder / "munge.sock"), "munged")
        self.daemon(self.client, "slurmctld", "slurmctld", "-D")
        self.wait(lambda: self.works("bash", "-c", ": </dev/tcp/h0/6817"), "slurmctld")
        for index, host in enumerate(self.network.hosts[1:], 1):
            self.daemon(host, f"slurmd-{index}", "slurmd", "-D", f"-Nnode{index}")
        states = ["sinfo", "-h", "-N", "-pmain", "-o%T"]
        self.wait(lambda: self.run(*states, check=False).stdout.split() == ["idle"] * 2, "nodes")

    def config(self):
        return _CONFIG.format(folder=self.folder)

    def held(self):
        return self.run("squeue", "-h", "-o%i").stdout.split()


class NewSlurm(Slurm):
    """Debian 13's Slurm 24.11, mounted over the system's on each host."""

    def check(self):
        super().check()
        if not (NEW_SLURM / "ready").exists():
            missing("Slurm 24.11 is not installed")

    def start(self):
        plugins = f"usr/lib/{sysconfig.get_config_var('MULTIARCH')}/slurm-wlm"
        for host in self.network.hosts:
            for path in (plugins, *SLURM_PROGRAMS):
                host.run(["mount", "--bind", NEW_SLURM / path, f"/{path}"])
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=disabled\n")
        super().start()
        assert self.run("sinfo", "--version").stdout.split()[1].startswith("24.11")

"""Install the schedulers that the rigs start. `nox -s clusters` runs this; it needs root on Debian.

Debian's packages go on the system, with their daemons kept from starting. Kubernetes and Slurm
24.11 go into $MONARCH_RIG_CACHE, by default ~/.cache/monarch-rigs. What is there already is kept.
"""

import contextlib
import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

CACHE = Path(os.environ.get("MONARCH_RIG_CACHE") or Path.home() / ".cache/monarch-rigs").absolute()
KUBERNETES = CACHE / "kubernetes"
NEW_SLURM = CACHE / "trixie"
SLURM_PROGRAMS = [
    *(f"usr/sbin/{name}-wlm" for name in ("slurmctld", "slurmd", "slurmstepd")),
    *(f"usr/bin/{name}" for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun")),
]
_PACKAGES = [
    "busybox-static",
    "containerd",
    "containernetworking-plugins",
    "debootstrap",
    "iproute2",
    "munge",
    "openssh-client",
    "openssh-server",
    "openssl",
    "patchelf",
    "runc",
    "slurm-client",
    "slurmctld",
    "slurmd",
]


def run(*command, **options):
    print("+", *command, flush=True)
    subprocess.run(command, check=True, **options)


def is_installed(package):
    query = ["dpkg-query", "-Wf", "${db:Status-Status}", package]
    if subprocess.run(query, capture_output=True, text=True).stdout == "installed":
        return True
    # Docker's own package supplies these, and Debian's would replace it.
    return package in ("containerd", "runc") and shutil.which(package) is not None


@contextlib.contextmanager
def no_daemons():
    policy = Path("/usr/sbin/policy-rc.d")
    if policy.exists():
        yield
        return
    policy.write_text("#!/bin/sh\nexit 101\n")
    try:
        policy.chmod(0o755)
        yield
    finally:
        policy.unlink()


def install_packages():
    if absent := [package for package in _PACKAGES if not is_installed(package)]:
        env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
        with no_daemons():
            run("apt-get", "update", "-qq")
            # A new machine is often still installing its own updates.
            options = ["-qqy", "--no-install-recommends", "-oDPkg::Lock::Timeout=600"]
            run("apt-get", "install", *options, *absent, env=env)


def install_kubernetes(folder):
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda is None:
        sys.exit("Kubernetes comes from conda-forge: install micromamba, mamba or conda first.")
    parts = [f"kubernetes-{part}=1.34" for part in ("server", "node", "client")]
    run(
        conda,
        "create",
        "-qy",
        "-p",
        folder,
        "--override-channels",
        "-c",
        "conda-forge",
        *parts,
        "etcd",
    )


def install_new_slurm(folder):
    # In a mount namespace, so that an interrupted run leaves nothing mounted.
    debootstrap = ["debootstrap", "--variant=minbase", "--include=slurmctld,slurmd,slurm-client"]
    run("unshare", "-m", *debootstrap, "trixie", folder, stdout=subprocess.DEVNULL)
    # The programs take their C library from the new tree, and so need no chroot.
    libraries = folder / "usr/lib" / sysconfig.get_config_var("MULTIARCH")
    (loader,) = libraries.glob("ld-linux-*.so.*")
    search = f"{libraries}/slurm-wlm:{libraries}"
    for program in SLURM_PROGRAMS:
        # A link in the tree, such as usr/sbin/slurmd, leads to the system's own program.
        assert (folder / program).resolve().is_relative_to(folder.resolve()), program
        run("patchelf", "--set-interpreter", loader, folder / program)
        run("patchelf", "--force-rpath", "--set-rpath", search, folder / program)


def main():
    if os.geteuid() != 0 or not shutil.which("apt-get"):
        sys.exit("The cluster rigs need root on Debian. Use a disposable machine or container.")
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Checkouts share the cache.
        install_packages()
        for folder, install in [(KUBERNETES, install_kubernetes), (NEW_SLURM, install_new_slurm)]:
            if not (folder / "ready").exists():
                shutil.rmtree(folder, ignore_errors=True)  # What an interrupted run left.
                install(folder)
                (folder / "ready").touch()


if __name__ == "__main__":
    main()

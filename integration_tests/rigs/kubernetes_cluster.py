"""Kubernetes on one node, with real pods on containerd.

Nothing can be pulled, so `IMAGE` is BusyBox, and the runtime mounts this machine's Python and the
checkout into every container.
"""

import hashlib
import io
import json
import os
import platform
import secrets
import shutil
import sys
import tarfile
from pathlib import Path

from rigs.cluster import ONE_THREAD_WORDS, PATH, ROOT, Rig, missing, require, require_module
from rigs.install import KUBERNETES

IMAGE = "localhost/monarch:test"
IP = "10.77.0.10"

# The node's namespaces are its own, but kernel settings and cgroups are the machine's. So the
# settings are read-only, with copies that hold what the kubelet insists on, and each cgroup tree is
# mounted again from the rig's own cgroup down.
_NODE = """
set -e
for folder in /run /var/lib /var/log; do mount -t tmpfs node $folder; done
show() { echo $2 >/run/shown-$3; mount --bind /run/shown-$3 /proc/sys/$1; }
show kernel/panic 10 1
show kernel/panic_on_oops 1 2
show vm/overcommit_memory 1 3
show vm/panic_on_oom 0 4
[ ! -e /proc/sys/kernel/keys ] || show kernel/keys/root_maxkeys 1000000 5
[ ! -e /proc/sys/kernel/keys ] || show kernel/keys/root_maxbytes 25000000 6
mount --rbind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
mount -o remount,bind,ro /sys
grep -E '^[^ ]+ /sys/fs/cgroup[^ ]* cgroup' /proc/mounts >/run/trees
while read -r _ folder kind options _; do
    umount $folder
    mount -t $kind -o $options node $folder
    # Version 2 hands controllers down only from a cgroup without processes.
    [ $kind = cgroup ] || { mkdir $folder/node; echo $$ >$folder/node/cgroup.procs; }
done </run/trees
containerd --config containerd.toml &
until ctr -a containerd.sock -n k8s.io images import image.tar; do sleep 0.5; done
kubelet --config kubelet.json --kubeconfig kubeconfig --node-ip $0 --cert-dir kubelet &
wait
"""

_ENTER = """
set -e
for folder in $0; do
    mkdir $folder
    for name in cpuset.cpus cpuset.mems; do
        [ ! -e $folder/$name ] || cat $folder/../$name >$folder/$name || :
    done
    echo $$ >$folder/cgroup.procs
done
exec unshare --cgroup --ipc --mount --pid --fork --mount-proc --kill-child "$@"
"""

_CONTAINERD = """
version = 2
root = "/var/lib/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = "{folder}/containerd.sock"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "{folder}/cni"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
base_runtime_spec = "{folder}/container.json"
"""


class Kubernetes(Rig):
    hosts = 1

    def check(self):
        require("containerd", "ctr", "runc", "busybox", "openssl", "/usr/lib/cni/bridge")
        if not (KUBERNETES / "ready").exists():
            missing("Kubernetes is not installed")
        require_module("kubernetes", "Kubernetes' Python client")

    def cgroups(self):
        """Return a new cgroup in each tree; in version 1 below ours, whose limits then hold."""
        own = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
        found = []
        for line in Path("/proc/mounts").read_text().splitlines():
            _, folder, kind, options, *_ = line.split()
            if kind.startswith("cgroup") and folder.startswith("/sys/fs/cgroup"):
                ours = [path for _, names, path in own if names.split(",")[0] in options.split(",")]
                found.append(Path(folder + "".join(ours), self.folder.name))
        return found

    def start(self):
        self.kubeconfig = str(self.folder / "kubeconfig")
        self.env |= {"PATH": f"{PATH}:{KUBERNETES}/bin", "KUBECONFIG": self.kubeconfig}
        self._start_control_plane()
        self._start_node()
        self.wait(lambda: self.works("kubectl", "get", "serviceaccount", "default"), "accounts")
        ready = ["kubectl", "wait", "--for=condition=Ready", "node/h0", "--timeout=2s"]
        self.wait(lambda: self.works(*ready), "the node")

    def held(self):
        return self.run("kubectl", "get", "statefulsets,pods,secrets", "-oname").stdout.split()

    def apply(self, manifest):
        self.run("kubectl", "apply", "-f", "-", input=manifest)

    def _write(self, name, content):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(
            content if isinstance(content, str) else json.dumps(content)
        )

    def _start_control_plane(self):
        key, certificate = self.folder / "key.pem", str(self.folder / "certificate.pem")
        self.run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"),
            *("-addext", f"subjectAltName=IP:{IP}", "-keyout", key, "-out", certificate),
        )
        token = secrets.token_hex(16)
        self._write("tokens.csv", f"{token},admin,admin,system:masters\n")
        cluster = {"server": f"https://{IP}:6443", "certificate-authority": certificate}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self._write("kubeconfig", config)
        self.daemon(self.client, "etcd", "etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self.daemon(
            *(self.client, "apiserver", "kube-apiserver", "--etcd-servers=http://127.0.0.1:2379"),
            *(f"--advertise-address={IP}", "--service-cluster-ip-range=10.96.0.0/24"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=https://test", "--cert-dir=apiserver"),
            *(f"--kubelet-client-certificate={certificate}", f"--kubelet-client-key={key}"),
            "--kubelet-preferred-address-types=InternalIP",
        )
        self.wait(lambda: self.works("kubectl", "get", "--raw=/readyz"), "the API server")
        common = ["--kubeconfig=kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self.daemon(self.client, "scheduler", "kube-scheduler", *common)
        self.daemon(
            *(self.client, "controllers", "kube-controller-manager", *common),
            *(f"--root-ca-file={certificate}", f"--flex-volume-plugin-dir={self.folder}/plugins"),
        )

    def _start_node(self):
        self._write_image()
        self._write("containerd.toml", _CONTAINERD.format(folder=self.folder, image=IMAGE))
        spec = json.loads(self.run("ctr", "oci", "spec").stdout)
        spec["process"].pop("rlimits", None)
        spec["mounts"] = [mount for mount in spec["mounts"] if mount["destination"] != "/run"]
        spec["mounts"] += [
            {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
            for path in _python_folders()
        ]
        self._write("container.json", spec)
        addresses = {
            "type": "host-local",
            "subnet": "10.88.0.0/24",
            "routes": [{"dst": "0.0.0.0/0"}],
        }
        bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
        self._write(
            "cni/pods.conflist", {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}
        )
        kubelet = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{self.folder}/containerd.sock",
            "authentication": {"x509": {"clientCAFile": f"{self.folder}/certificate.pem"}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "evictionHard": {"memory.available": "1Mi"},
            "failSwapOn": False,
            "makeIPTablesUtilChains": False,
            "oomScoreAdj": int(Path("/proc/self/oom_score_adj").read_text()),
            "protectKernelDefaults": True,
            "resolvConf": "",
            "volumePluginDir": f"{self.folder}/plugins",
        }
        self._write("kubelet.json", kubelet)
        # Pods have networks of their own; the PID namespace is what ends them with the rig.
        isolated = ["sh", "-c", _ENTER, " ".join(map(str, self.cgroups()))]
        self.daemon(self.client, "node", *isolated, "sh", "-c", _NODE, IP)

    def _write_image(self):
        busybox = Path(shutil.which("busybox", path=PATH)).read_bytes()
        users = b"root:x:0:0::/:/bin/sh\n"
        layer = _tar(
            {"bin/sh": busybox, "bin/sleep": busybox, "etc/passwd": users, "tmp/.keep": b""}
        )
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {
                "Cmd": ["/bin/sleep", "100000"],
                "Env": [
                    f"PATH={Path(sys.executable).parent}:/usr/bin:/bin",
                    f"HOME={self.env['HOME']}",
                    *ONE_THREAD_WORDS,
                ],
            },
            "rootfs": {
                "type": "layers",
                "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"],
            },
        }
        manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
        files = {"config.json": config, "manifest.json": manifest}
        image = {name: json.dumps(content).encode() for name, content in files.items()}
        (self.folder / "image.tar").write_bytes(_tar({"layer.tar": layer, **image}))


def _python_folders():
    wanted = {"/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, str(ROOT)}
    wanted |= {path for path in sys.path if path.endswith("site-packages")}
    found = [Path(path) for path in wanted if os.path.isdir(path)]
    return sorted(str(path) for path in found if not set(path.parents) & set(found))


def _tar(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()

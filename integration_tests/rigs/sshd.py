"""OpenSSH on h1 and h2. `ssh -F rig.config` logs in, also to the alias `second`."""

import shutil

from rigs.cluster import ONE_THREAD_WORDS, PATH, Rig, require


class Sshd(Rig):
    def check(self):
        require("sshd", "ssh", "ssh-keygen")

    def start(self):
        for key in ("host", "user"):
            self.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key)
        known = self.folder / "known_hosts"
        known.write_text("* " + (self.folder / "host.pub").read_text())
        self.config = self.folder / "ssh_config"
        self.config.write_text(
            f"IdentityFile {self.folder}/user\nIdentitiesOnly yes\nUserKnownHostsFile {known}\n"
            "KexAlgorithms curve25519-sha256\nHost second\n  HostName 10.77.0.12\n"
        )
        server = self.folder / "sshd_config"
        server.write_text(
            f"HostKey {self.folder}/host\nAuthorizedKeysFile {self.folder}/user.pub\n"
            "StrictModes no\nPasswordAuthentication no\nPidFile none\n"
            f"SetEnv HOME={self.env['HOME']} TMPDIR={self.folder} {' '.join(ONE_THREAD_WORDS)}\n"
        )
        (self.folder / "home/.bashrc").write_text("echo -n 'A login script that talks.'\n")
        for host in self.network.hosts[1:]:
            host.run(["mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run"])
            host.run(["mkdir", "/run/sshd"])
            self.daemon(host, f"sshd-{host.name}", shutil.which("sshd", path=PATH), "-Def", server)
        for name in ("h1", "h2"):
            self.wait(lambda name=name: self.works("ssh", "-F", self.config, name, "true"), name)

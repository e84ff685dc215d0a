import shlex
import signal
import sys

import pytest
from job_contract import JobContract, program, reported
from rigs.sshd import Sshd


@pytest.fixture(scope="module")
def rig():
    with Sshd() as rig:
        yield rig


class TestSSHJob(JobContract):
    plugin = "ssh"
    host_names = ["h1", "h2"]

    def definition(self, rig):
        return f"""
            def ssh(hosts, **options):
                return SSHJob(hosts=hosts, ssh_args=["-F", {str(rig.config)!r}], **options)

            def make(meshes, broken=False):
                # When broken, the first host starts and must be released again.
                hosts = iter(["root@h1:22", "no-such.invalid" if broken else "second"])
                return ssh({{name: [next(hosts) for _ in range(n)] for name, n in meshes.items()}})
            """

    def test_a_typed_host_list_and_an_odd_interpreter_path(self, rig, run, folder):
        python = folder / "my python; $(true)"
        python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
        python.chmod(0o755)
        listed = "# the lab\r\n h[1-2] , \r\n\r\n"
        done = run(
            f"""
            job = ssh({listed!r}, python_exe={str(python)!r}, monarch_port=0)
            hosts = job.state(None).hosts
            names = hosts.spawn_procs().spawn("probe", Probe).where.call().get().values()
            wanted = dict(WANTED=os.getcwd())
            assert exec_command(hosts, 'test "$PWD" = "$WANTED"', wanted).get() == 0
            job.kill()
            report(names=names)
            """
        )
        assert reported(done.stdout) == {"names": ["h1", "h2"]}
        rig.wait_until_released()

    def test_monarch_run_takes_a_hostfile_and_releases_its_hosts_when_terminated(self, rig, folder):
        (folder / "my hosts").write_bytes(b"\xef\xbb\xbf# the lab\r\nh[1-2] slots=8\r\n")
        (folder / "a 'rank'.py").write_text(
            "import os, signal, sys\n"
            "said = os.uname().nodename, os.getenv('RANK'), os.getenv('MASTER_ADDR'), sys.argv[1]\n"
            "os.write(1, ' '.join(said).encode() + b'\\n')\n"
            "signal.pause()\n"
        )
        words = ["run", "--hostfile=my hosts", f"--ssh-args=-F {shlex.quote(str(rig.config))}"]
        words += ["a 'rank'.py", "$(true) b"]
        with rig.start_script(f"from monarch.tools.cli import main; main({words})", folder) as run:
            lines = sorted(run.stdout.readline() for _ in range(2))
            run.terminate()
            errors = run.communicate()[1]
        assert lines == [f"[run {n}] h{n + 1} {n} h1 $(true) b\n" for n in range(2)], errors
        assert run.returncode == 128 + signal.SIGTERM
        rig.wait_until_released()

    def test_a_held_port_is_named_and_its_job_refuses_strangers_and_lives_on(self, rig, run):
        run(
            """
            import pytest
            from monarch.transport import Credentials, Refused, dial

            job = ssh("h1")
            job.apply()
            with pytest.raises(RuntimeError, match="h1: .*Address already in use"):
                ssh("h1 h2").apply()
            with pytest.raises(Refused):
                dial("tcp://h1:22222", Credentials(secret=b"another job's"), 60)
            assert job.alive()
            job.kill()
            """
        )
        rig.wait_until_released()

    def test_an_interrupted_start_releases_the_hosts_that_had_started(self, rig, folder):
        python = folder / "python"
        python.write_text(
            f'#!/bin/sh\n[ "$(uname -n)" = h1 ] || exec cat >/dev/null\n'
            f'exec "{sys.executable}" "$@"\n'
        )
        python.chmod(0o755)
        text = program(self.definition(rig), f"ssh('h1 h2', python_exe={str(python)!r}).state()")
        with rig.start_script(text, folder) as script:
            rig.wait(lambda: rig.works("bash", "-c", ": </dev/tcp/h1/22222"), "the first worker")
            script.send_signal(signal.SIGTERM)
            script.communicate()
        assert script.returncode == 128 + signal.SIGTERM
        rig.wait_until_released()

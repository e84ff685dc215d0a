"""What `SlurmJob` must do on every release of Slurm."""

import signal

from job_contract import JobContract, program, reported


class SlurmContract(JobContract):
    plugin = "slurm"
    host_names = ["h1", "h2"]

    def definition(self, rig):
        return """
            def make(meshes, broken=False):
                return SlurmJob(
                    meshes,
                    python_exe="/no-such/python" if broken else None,
                    job_name="it's | a \\"job\\" $(true)",
                    slurm_args=[
                        "--comment=two words",
                        "--export HOME,PATH,SLURM_CONF,TMPDIR,OMP_NUM_THREADS,MKL_NUM_THREADS",
                    ],
                    time_limit="30",
                )
            """

    def test_a_queued_job_shows_its_reason_and_is_cancelled_by_an_interrupt(self, rig, folder):
        text = program(
            """
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            SlurmJob({"hosts": 1}, partition="closed").state()
            """
        )
        with rig.start_script(text, folder) as script:
            assert any("PENDING (PartitionDown)" in line for line in script.stderr)
            script.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in script.stderr.read()
        assert not (folder / ".monarch/job_state.pkl").exists()
        rig.wait_until_released()

    def test_an_interrupt_during_the_submission_cancels_the_job(self, rig, run, folder):
        (folder / "sbatch").write_text(
            '#!/bin/sh\nid=$(PATH=${PATH#*:} sbatch "$@") && kill -TERM $PPID && echo $id\n'
        )
        (folder / "sbatch").chmod(0o755)
        text = "SlurmJob({'hosts': 1}, partition='closed').state()"
        done = run(text, check=False, PATH=f"{folder}:{rig.env['PATH']}")
        assert done.returncode == 128 + signal.SIGTERM, done.stderr
        rig.wait_until_released()

    def test_refusals_timeouts_and_ended_jobs_are_explained(self, rig, run):
        run(
            """
            import pytest, subprocess

            with pytest.raises(RuntimeError, match="(?s)Failed to submit.*invalid partition"):
                SlurmJob({"hosts": 1}, partition="absent").state()
            with pytest.raises(RuntimeError, match="Timeout waiting for SLURM job .* PENDING"):
                SlurmJob({"hosts": 1}, partition="closed", job_start_timeout=0.1).state()
            job = SlurmJob({"hosts": 1}, partition="closed")
            job.apply()
            assert job.alive()
            subprocess.run(["scancel", job.job_id], check=True)
            with pytest.raises(RuntimeError, match="no longer active.*status CANCELLED"):
                job.state()
            """
        )
        rig.wait_until_released()

    def test_a_batch_script_joins_its_own_job_which_ends_with_it(self, rig, run, folder):
        (folder / "my client.py").write_text(
            program(
                """
                job = LocalJob()  # Inside a batch job, any job stands for that one.
                probes = job.state().hosts.spawn_procs().spawn("probe", Probe)
                job.kill()
                report(names=probes.where.call().get().values(), argv=sys.argv[1:])
                """
            )
        )
        submit = """
            job = make({"hosts": 2})
            job.apply("'my client.py' --say 'a b; $x'")
            report(log=job.log_path, id=job.job_id)
            """
        job = reported(run(submit).stdout)
        rig.wait_until_released()
        with open(job["log"]) as log:
            assert reported(log.read()) == {"names": ["h1", "h2"], "argv": ["--say", "a b; $x"]}
        state = rig.run("squeue", "-h", "-tall", f"-j{job['id']}", "-o%T").stdout
        assert state.strip() == "COMPLETED"
        assert not list(folder.glob(".monarch/batch/*"))

def test_procs_start_when_a_fork_hook_has_reset_the_wakeup_descriptor(run_script, tmp_path):
    # asyncio registers this hook from Python 3.12.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\nos.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))"
    )
    script = """
        from monarch.actor import this_host
        print(this_host().spawn_procs({"gpus": 1}).initialized.get())
    """
    assert run_script(script, env={"PYTHONPATH": str(tmp_path)}).stdout == "True\n"

"""Find job classes by name in the `monarch.allocators` entry-point group.

Threading: any thread. Only the plugin that is asked for is imported.
"""

from monarch.job._trait import JobTrait

_GROUP = "monarch.allocators"


def job_types() -> list[str]:
    """Return the names that `find_job` accepts."""
    from importlib.metadata import entry_points

    return sorted(entry_points(group=_GROUP).names)


def find_job(name: str) -> type[JobTrait]:
    """Return the job class that an installed package registered as `name`."""
    from importlib.metadata import entry_points

    installed = entry_points(group=_GROUP)
    if name not in installed.names:
        raise LookupError(
            f"No allocator is named {name!r}. Choose from {sorted(installed.names)}, "
            "or install the package that provides it."
        )
    entry = installed[name]
    try:
        job = entry.load()
    except Exception as error:
        raise ImportError(
            f"The allocator {name!r} ({entry.value}) failed to load: {error!r}. "
            "Repair or uninstall its package."
        ) from error
    if not (isinstance(job, type) and issubclass(job, JobTrait)):
        raise TypeError(
            f"The allocator {name!r} ({entry.value}) must be a subclass of monarch.job.JobTrait."
        )
    return job

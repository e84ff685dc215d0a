"""`python -m monarch.job.worker`: what a job runs on each of its hosts."""

import sys

from monarch.job._worker_main import main

__all__ = ["main"]

if __name__ == "__main__":
    sys.exit(main())

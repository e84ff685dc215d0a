"""Run one case in its own process, and answer each byte from the driver with one sample."""

import os
import sys

import groups  # noqa: F401

from harness.model import ROWS, Effort


def main(row, label, scale, requests, replies):
    samples = ROWS[row].cases[label].samples(Effort(float(scale)))
    for fd in (requests, replies):
        os.set_inheritable(int(fd), False)
    try:
        while os.read(int(requests), 1):
            os.write(int(replies), f"{float(next(samples))!r}\n".encode())
    finally:
        samples.close()


if __name__ == "__main__":
    main(*sys.argv[1:])

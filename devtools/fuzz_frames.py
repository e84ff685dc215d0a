"""Fuzz the frame decoder: `pip install atheris`, then `python devtools/fuzz_frames.py -runs=N`."""

import sys

import atheris

with atheris.instrument_imports():
    from monarch.transport._frames import ProtocolError, decode, encode


def decodes_to_what_it_consumed(data: bytes) -> None:
    try:
        frames, used = decode(data)
    except ProtocolError:
        return
    assert b"".join(encode(*frame) for frame in frames) == data[:used]


if __name__ == "__main__":
    atheris.Setup(sys.argv, decodes_to_what_it_consumed)
    atheris.Fuzz()

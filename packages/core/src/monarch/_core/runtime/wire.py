"""The kinds and flags of the frames that procs exchange.

`token` names the reply that a frame asks for. On a one-way frame it is the
sending actor's number, for returning the message, or 0 for never. `rank` is
the receiver's rank in the view that was called, and `slot` its root rank.
Routes are marshalled plain data, so reading one runs no user code.
"""

from __future__ import annotations

from typing import TypeAlias

from monarch.transport import FIRST_FREE_FLAG, FIRST_FREE_KIND

ProcAddress: TypeAlias = tuple[str, str]
"""A host's name and a process's name on it."""

(
    CALL,  # route: mesh uid, method, view labels, view sizes
    SPAWN,  # route: a `SpawnOrder`
    STOP,  # route: mesh uid, reason, patience
    BURY,  # route: mesh uid, why it is gone from this proc
    CANCEL,  # route: mesh uid
    SYNC,  # answered on arrival, or after the bootstrap
    ASK,  # body: a function to run for the answer
    PORT,  # route: the port's id
    FORWARDED_REPLY,  # a reply from a process other than the one that was called
    FAILED,  # route: mesh uid, cause
    BOUNCE,  # route: destination, why
    PROBE,  # route: mesh uid, probe id, the endpoints passed
    MARK,  # route: a stream of casts; token: the cast that follows this link's frames so far
    FENCE,  # route: a stream; token: the cast that this link's next frames follow
    LIFT,  # route: a stream whose casts will not come, so that no fence stands
) = range(FIRST_FREE_KIND, FIRST_FREE_KIND + 15)

PLAIN = FIRST_FREE_FLAG
"""The body is a pickle of builtin scalars."""

# Requests.
ONE_WAY = FIRST_FREE_FLAG << 1
EXTRAS = FIRST_FREE_FLAG << 2
DRAIN = FIRST_FREE_FLAG << 3
AFTER_BOOTSTRAP = FIRST_FREE_FLAG << 4

# Replies and port messages.
RAISED = FIRST_FREE_FLAG << 1
"""The endpoint raised."""
RAISE_AS_IS = FIRST_FREE_FLAG << 2
"""The body is an exception given to `Port.exception`."""
DEAD = FIRST_FREE_FLAG << 3
STOPPED = FIRST_FREE_FLAG << 4
CREDIT = FIRST_FREE_FLAG << 5
"""`token` is the running total of bytes that the receiver has processed."""
ANY_ERROR = RAISED | RAISE_AS_IS | DEAD | STOPPED

PLAIN_TYPES = frozenset({int, float, str, bool, type(None)})
MESSAGE_OVERHEAD = 512
"""What a waiting message costs its receiver beyond its bytes, for back-pressure."""

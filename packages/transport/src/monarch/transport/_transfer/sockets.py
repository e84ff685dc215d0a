"""Copy through sockets, straight from one buffer to the other. This path always applies.

Threading: any thread.
"""

from __future__ import annotations

import struct

from .._handshake import same_machine
from .job import Transfer, cores
from .spans import Piece
from .staging import receive_pieces, send_pieces
from .stream import READ, WRITE

PLACE = struct.Struct("<QQQ")  # segment, offset, length


class Sockets:
    priority = 0

    def suits(self, transfer: Transfer) -> bool:
        return True

    def run(self, transfer: Transfer) -> str:
        names = []

        def copy(pieces: list[Piece]) -> None:
            places = b"".join([PLACE.pack(piece[0], piece[1], piece[3]) for piece in pieces])
            with transfer.peer.stream(transfer.deadline) as stream:
                stream.ask(WRITE if transfer.writing else READ, transfer.region.key, places)
                if transfer.writing:
                    send_pieces(pieces, stream.send)
                    stream.expect_answer()
                else:
                    receive_pieces(pieces, stream.receive)
                names.append("unix" if same_machine(stream.sock) else "tcp")

        # A stream keeps a core busy at each end, and both ends may be on this machine.
        transfer.in_parallel(copy, min(cores() // 2, 4))
        return names[0]


PATH = Sockets()

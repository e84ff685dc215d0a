"""Addresses, framing, authentication, serialisation, shared memory and one-sided copies.

This package knows nothing of actors. Each name is imported when it is first used.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._address import Address as Address
    from ._address import connect as connect
    from ._address import listen as listen
    from ._arrays import keep_cuda_tensors_when as keep_cuda_tensors_when
    from ._buffers import take_buffer as take_buffer
    from ._connection import Buffers as Buffers
    from ._connection import Connection as Connection
    from ._credentials import Credentials as Credentials
    from ._credentials import Tls as Tls
    from ._credentials import default_secret as default_secret
    from ._frames import FIRST_FREE_FLAG as FIRST_FREE_FLAG
    from ._frames import FIRST_FREE_KIND as FIRST_FREE_KIND
    from ._frames import REPLY as REPLY
    from ._frames import Frame as Frame
    from ._handshake import Refused as Refused
    from ._handshake import admit as admit
    from ._handshake import dial as dial
    from ._handshake import same_machine as same_machine
    from ._parcel import Parcel as Parcel
    from ._poller import Poller as Poller
    from ._poller import Timer as Timer
    from ._poller import Waiter as Waiter
    from ._schemes import Scheme as Scheme
    from ._serialize import add_reducer as add_reducer
    from ._serialize import dumps as dumps
    from ._serialize import loads as loads
    from ._slabs import Lease as Lease
    from ._slabs import SlabPool as SlabPool
    from ._slabs import SlabReader as SlabReader
    from ._transfer.job import Transfer as Transfer
    from ._transfer.job import TransferPath as TransferPath
    from ._transfer.nixl import has_rdma_hardware as has_rdma_hardware
    from ._transfer.nixl import nixl_package as nixl_package
    from ._transfer.paths import default_paths as default_paths
    from ._transfer.paths import drop_region as drop_region
    from ._transfer.paths import first_path as first_path
    from ._transfer.paths import run_transfer as run_transfer
    from ._transfer.regions import Exposure as Exposure
    from ._transfer.regions import Region as Region
    from ._transfer.regions import TransferError as TransferError
    from ._transfer.regions import expose as expose
    from ._transfer.regions import this_machine as this_machine
    from ._transfer.regions import try_drop as try_drop
    from ._transfer.server import serve_transfers as serve_transfers
    from ._transfer.spans import Span as Span
    from ._transfer.spans import note_overwritten as note_overwritten
    from ._transfer.spans import span_of as span_of
    from ._transfer.stream import PathUnavailable as PathUnavailable
    from ._transfer.stream import Peer as Peer
    from ._transfer.trees import Layout as Layout
    from ._transfer.trees import describe_tree as describe_tree
    from ._transfer.trees import match_tree as match_tree
    from ._unpicklable import unpicklable_part as unpicklable_part

_EXPORTS = {
    "_connection": ("Buffers", "Connection"),
    "_frames": ("FIRST_FREE_FLAG", "FIRST_FREE_KIND", "REPLY", "Frame"),
    "_parcel": ("Parcel",),
    "_poller": ("Poller", "Timer", "Waiter"),
    "_transfer.nixl": ("has_rdma_hardware", "nixl_package"),
    "_transfer.trees": ("Layout", "describe_tree", "match_tree"),
    "_transfer.server": ("serve_transfers",),
    "_transfer.paths": ("default_paths", "drop_region", "first_path", "run_transfer"),
    "_transfer.job": ("Transfer", "TransferPath"),
    "_transfer.stream": ("PathUnavailable", "Peer"),
    "_transfer.regions": (
        "Exposure",
        "Region",
        "TransferError",
        "expose",
        "this_machine",
        "try_drop",
    ),
    "_transfer.spans": ("Span", "note_overwritten", "span_of"),
    "_handshake": ("Refused", "admit", "dial", "same_machine"),
    "_credentials": ("Credentials", "Tls", "default_secret"),
    "_schemes": ("Scheme",),
    "_address": ("Address", "connect", "listen"),
    "_arrays": ("keep_cuda_tensors_when",),
    "_buffers": ("take_buffer",),
    "_serialize": ("add_reducer", "dumps", "loads"),
    "_slabs": ("Lease", "SlabPool", "SlabReader"),
    "_unpicklable": ("unpicklable_part",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}

__all__ = sorted(_HOMES)

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return __all__

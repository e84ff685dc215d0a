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
    from ._credentials import Credentials as Credentials
    from ._credentials import Tls as Tls
    from ._credentials import default_secret as default_secret
    from ._handshake import Refused as Refused
    from ._handshake import admit as admit
    from ._handshake import dial as dial
    from ._handshake import same_machine as same_machine
    from ._schemes import Scheme as Scheme
    from ._serialize import add_reducer as add_reducer
    from ._serialize import dumps as dumps
    from ._serialize import loads as loads
    from ._slabs import Lease as Lease
    from ._slabs import SlabPool as SlabPool
    from ._slabs import SlabReader as SlabReader
    from ._unpicklable import unpicklable_part as unpicklable_part

_EXPORTS = {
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

"""Turn the security arguments of workers and attachments into credentials.

Threading: any thread.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    from monarch.transport import Credentials

Pem: TypeAlias = "str | os.PathLike[str] | None"

TRUST_ALL = "trust_all_connections"


def credentials_from(private_key: Pem, ca: Pem, secret: bytes | str | None) -> Credentials:
    """Check the arguments. The default secret is left for `with_secret` to fetch."""
    from monarch.transport import Credentials, Tls

    key = secret.encode() if isinstance(secret, str) else secret
    if private_key is None and ca in (None, TRUST_ALL):
        return Credentials(key, Tls.from_environment(), trust_all=ca == TRUST_ALL)
    if private_key is None or ca in (None, TRUST_ALL):
        raise NotImplementedError(
            "TLS takes both `private_key`, a PEM file with this side's key and certificate, and "
            "`ca`, the PEM file of the authority that signed both sides. Omit both to use the "
            f'shared secret, or pass only ca="{TRUST_ALL}" to accept anyone.'
        )
    own, authority = _pem_file("private_key", private_key), _pem_file("ca", ca)
    return Credentials(key, Tls(own, own, authority))


def with_secret(credentials: Credentials, *, dialling: bool) -> Credentials:
    """Return the credentials for a network address, reading the default secret if need be."""
    from dataclasses import replace

    from monarch.transport import default_secret

    if credentials.secret is not None or credentials.tls is not None:
        return credentials
    if credentials.trust_all:
        # A worker may still ask for a secret, so a client offers the one it has.
        variables = {"MONARCH_SECRET", "MONARCH_SECRET_FILE"} & os.environ.keys()
        if not (
            dialling and (variables or os.path.exists(os.path.expanduser("~/.monarch/secret")))
        ):
            return credentials
    return replace(credentials, secret=default_secret())


def _pem_file(argument: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "PRIVATE KEY" in str(value):
        raise NotImplementedError(f"`{argument}` takes the path of a PEM file, not its contents.")
    if not os.path.isfile(value):
        raise FileNotFoundError(
            f"`{argument}` names the PEM file {str(value)!r}, which is missing."
        )
    return os.path.abspath(value)

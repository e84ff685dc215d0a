"""What a process proves itself with. Threading: any thread."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Both peers must present a certificate that `ca` signed."""

    certificate: str
    private_key: str
    ca: str
    check_hostname: bool = True

    @classmethod
    def from_environment(cls) -> Tls | None:
        """Read MONARCH_TLS_CERT, MONARCH_TLS_KEY and MONARCH_TLS_CA; None if all are unset."""
        names = "MONARCH_TLS_CERT", "MONARCH_TLS_KEY", "MONARCH_TLS_CA"
        missing = [name for name in names if not os.environ.get(name)]
        if len(missing) == len(names):
            return None
        if missing:
            raise ValueError(f"TLS is half configured: also set {' and '.join(missing)}.")
        certificate, private_key, ca = (os.environ[name] for name in names)
        return cls(certificate, private_key, ca)


@dataclass(frozen=True)
class Credentials:
    """How network peers are checked. Unix sockets check the peer's user instead.

    `secret=None` means `default_secret()`, unless `tls` or `trust_all` is set. `tls=None` means
    `Tls.from_environment()`. A listener also accepts `other_secrets`. `trust_all` accepts a peer
    that proves no secret.
    """

    secret: bytes | None = field(default=None, repr=False)
    tls: Tls | None = None
    trust_all: bool = False
    other_secrets: tuple[bytes, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        for secret in (self.secret, *self.other_secrets):
            if secret is not None and not isinstance(secret, bytes):
                raise TypeError(f"A secret must be bytes, not {type(secret).__name__}.")
            if secret == b"":
                raise ValueError("A secret cannot be empty. Pass None to use the default one.")


def default_secret() -> bytes:
    """Return $MONARCH_SECRET, or what $MONARCH_SECRET_FILE or else ~/.monarch/secret holds.

    The last is made on first use. Surrounding white space is not part of a secret.
    """
    if text := os.environ.get("MONARCH_SECRET", "").strip():
        return os.fsencode(text)
    path = os.environ.get("MONARCH_SECRET_FILE")
    if not path:
        path = os.path.expanduser("~/.monarch/secret")
        if not os.path.exists(path):
            _create_secret(path)
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            raise PermissionError(
                f"Other users have access to the secret in {path}. Run `chmod 600` on it."
            )
        secret = file.read().strip()
    if not secret:
        raise ValueError(f"The secret file {path} is empty. Put a long random string in it.")
    return secret


def _create_secret(path: str) -> None:
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    draft = f"{path}.{os.urandom(8).hex()}"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(fd, "w") as file:
            file.write(os.urandom(32).hex() + "\n")
        # A link never replaces, so hosts that share a home and start together agree on one secret.
        with suppress(FileExistsError):
            os.link(draft, path)
    finally:
        os.unlink(draft)

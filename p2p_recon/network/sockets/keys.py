"""The fleet's key: its text, its file, and the TLS certificate that is derived from it.

No error repeats a key, and the private key that is derived from it is never on disk.
"""

import os
import re
import secrets
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from p2p_recon.core.errors import InputError

_KEY = re.compile(r"[0-9a-fA-F]{64}")
_ADVICE = "Make one with Node.new_key()."


def new_key() -> str:
    """Return 32 random bytes as hexadecimal text."""
    return secrets.token_hex(32)


def check_key(key: object) -> str:
    """Return the key without the space around it, or refuse one that is malformed or weak."""
    if not isinstance(key, str) or not _KEY.fullmatch(key.strip()):
        raise InputError(f"The key must be text of 64 hexadecimal digits. {_ADVICE}")
    key = key.strip().lower()
    secret = bytes.fromhex(key)
    # A pattern or a count takes few different steps. Random bytes take about 29.
    steps = {(secret[index] - secret[index - 1]) % 256 for index in range(len(secret))}
    if min(len(set(secret)), len(steps)) < 16:
        raise InputError(f"The key is weak: its digits follow a pattern. {_ADVICE}")
    return key


def write_key(path: str | Path, key: str) -> None:
    """Put a key in a new file that only its owner can read."""
    key = check_key(key)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "w") as file:
                print(key, file=file, flush=True)
                os.fsync(descriptor)
        except OSError:
            Path(path).unlink()
            raise
    except OSError as error:
        raise InputError(f"{path}: can't write the key: {error.strerror}.") from None


def read_key(path: str | Path) -> str:
    """Return the key in a file that only its owner can read."""
    if _KEY.fullmatch(str(path).strip()):
        raise InputError("Give the name of the file that holds the key, not the key itself.")
    try:
        with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise InputError(f"Others can read or change this key. Run: chmod 600 {path}")
            return check_key(file.read(1024))
    except OSError as error:
        raise InputError(f"{path}: can't read the key: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def tls_context(key: str, *, server: bool) -> ssl.SSLContext:
    """Return TLS 1.3 settings that show the fleet's certificate, and trust no other."""
    private = Ed25519PrivateKey.from_private_bytes(bytes.fromhex(check_key(key)))
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "fleet")])
    # The dates let a device join whatever its clock says.
    first, last = datetime(1960, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC)
    builder = x509.CertificateBuilder(name, name, private.public_key(), 1, first, last)
    certificate = builder.sign(private, None).public_bytes(Encoding.PEM)
    secret = private.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    context.load_verify_locations(cadata=certificate.decode())
    with _piped(certificate) as certificate_path, _piped(secret) as secret_path:
        context.load_cert_chain(certificate_path, secret_path)
    return context


@contextmanager
def _piped(content: bytes) -> Iterator[str]:
    """Give a few bytes a path without a disk, since `ssl` loads a key only from a path."""
    reading, writing = os.pipe()
    try:
        with os.fdopen(writing, "wb") as pipe:
            pipe.write(content)
        yield f"/dev/fd/{reading}"
    finally:
        os.close(reading)

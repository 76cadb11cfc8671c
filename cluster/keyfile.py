"""A cluster's one secret: a private key and its self-signed certificate, in one PEM file."""

from __future__ import annotations

import os
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

from distributed import Security

try:
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("TLS needs cryptography; install multigpu's cluster extra") from error

_ROLES = ("client", "scheduler", "worker")


def generate(days: int = 365) -> bytes:
    """Valid since yesterday: a host whose clock lags would refuse `Security.temporary`'s."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=multigpu")
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=days),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)


def write(path: Path, pem: bytes) -> None:
    """Never readable by others, not even for a moment, and never over another file."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(pem)


@contextmanager
def temporary(pem: bytes, folder: Path | None = None) -> Iterator[Path]:
    with TemporaryDirectory(prefix="multigpu-key-", dir=folder) as private:
        write(path := Path(private, "cluster.pem"), pem)
        yield path


def checked(path: str | Path) -> str:
    """The absolute path of a key file that is private, whole and in date."""
    path = Path(path).expanduser().absolute()
    remedy = "make one with `node.py key`, and copy it to every host"
    if not path.is_file():
        raise FileNotFoundError(f"there is no key file {path}; {remedy}")
    if path.stat().st_mode & 0o077:
        raise PermissionError(f"{path} is open to other users; `chmod 600` it, or make a new key")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(path, password="")
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (ssl.SSLError, ValueError):
        raise ValueError(f"{path} does not hold a key and its certificate; {remedy}") from None
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not first <= datetime.now(UTC) <= last:
        raise ValueError(f"{path} is valid from {first:%F} to {last:%F} only; {remedy}")
    return str(path)


def security(path: str | Path) -> Security:
    """For ``mg.connect(address, security=...)``."""
    path = checked(path)
    files = {f"tls_{role}_{part}": path for role in _ROLES for part in ("cert", "key")}
    return Security(require_encryption=True, tls_ca_file=path, **files)


def environment(path: str | Path) -> dict[str, str]:
    """The same, as the variables that every Dask process reads."""
    names = ["CA_FILE", *(f"{role}__{part}" for role in _ROLES for part in ("cert", "key"))]
    files = dict.fromkeys(
        (f"DASK_DISTRIBUTED__COMM__TLS__{name.upper()}" for name in names), checked(path)
    )
    return {**files, "DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}

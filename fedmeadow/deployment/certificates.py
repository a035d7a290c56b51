"""A certificate authority and its server's certificate, on the curve P-384."""

import ipaddress
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedmeadow.common.errors import InputError

VALID_DAYS = 5 * 365


def issue(hosts: Sequence[str]) -> tuple[bytes, bytes, bytes]:
    """The authority's certificate, the server's, and the server's key.

    The authority's key is not kept, so nobody can ever pass as the server with another.
    """
    authority, server = _new_key(), _new_key()
    issuer = _name("FedMeadow authority")
    now = datetime.now(UTC)

    def sign(
        subject: x509.Name, key: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType
    ) -> bytes:
        is_authority = key is authority
        builder = x509.CertificateBuilder(
            issuer,
            subject,
            key.public_key(),
            x509.random_serial_number(),
            now - timedelta(days=1),  # clocks differ
            now + timedelta(days=VALID_DAYS),
        ).add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), True)
        usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
        builder = builder.add_extension(usage, critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
            *more,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority, hashes.SHA384()).public_bytes(Encoding.PEM)

    names = x509.SubjectAlternativeName([_host(host) for host in dict.fromkeys(hosts)])
    purpose = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
    return (
        sign(issuer, authority),
        sign(_name("FedMeadow server"), server, names, purpose),
        server.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def supernode_keys() -> tuple[bytes, bytes]:
    """The private and the public key, in the OpenSSH form that Flower reads."""
    key = _new_key()
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, serialization.NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH),
    )


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", host):
            raise InputError(f"'{host}' is no host name or IP address. Give no port.") from None
        return x509.DNSName(host)

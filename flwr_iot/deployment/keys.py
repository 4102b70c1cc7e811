"""Makes the server's certificate and the devices' keys."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

_VALID = datetime.timedelta(days=3650)
_CLOCK_SLACK = datetime.timedelta(days=1)
_AUTHORITY = "flwr-iot authority"


def _new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


def _certificate(
    subject: str, key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey, *more: x509.ExtensionType
) -> bytes:
    now, signs = datetime.datetime.now(datetime.UTC), key is signer
    names = [x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]) for name in (_AUTHORITY, subject)]
    builder = x509.CertificateBuilder(
        names[0], names[1], key.public_key(), x509.random_serial_number(), now - _CLOCK_SLACK, now + _VALID
    )
    usage = x509.KeyUsage(
        digital_signature=True, key_cert_sign=signs, crl_sign=signs, content_commitment=False, key_encipherment=False,
        data_encipherment=False, key_agreement=False, encipher_only=False, decipher_only=False,
    )  # fmt: skip
    for critical in (x509.BasicConstraints(ca=signs, path_length=0 if signs else None), usage):
        builder = builder.add_extension(critical, critical=True)
    identifiers = (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    )
    for extension in (*identifiers, *more):
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)


def server_certificates(hosts: list[str]) -> tuple[bytes, bytes, bytes]:
    """Return the authority's certificate, the server's, and the server's key.

    The authority's key is thrown away, so nobody can ever sign another certificate that the devices would trust.
    """
    authority, key = _new_key(), _new_key()
    names = x509.SubjectAlternativeName(map(_host, dict.fromkeys(hosts)))
    return (
        _certificate(_AUTHORITY, authority, authority),
        _certificate(
            "flwr-iot server", key, authority, names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        ),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def device_keys() -> tuple[bytes, bytes]:
    """Return a private key and its public one, in the format that Flower reads."""
    key = _new_key()
    return (
        key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()),
        key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n",
    )

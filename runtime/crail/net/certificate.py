"""A server's own certificate. Its key is never on a disk, and ends with the process.

`ssl` cannot make one, so this needs `cryptography`. No client imports it.
"""

import datetime
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from crail.net.tls import new_context


def self_signed() -> tuple[ssl.SSLContext, bytes]:
    """A server's context with a new key, and its certificate as clients will receive it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "crail")])
    # Nobody checks the dates, so a wrong clock does no harm.
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    context = new_context(is_server=True)
    # `ssl` loads keys only by a file's name.
    with open(os.memfd_create("crail-key"), "wb", buffering=0) as file:
        file.write(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        file.write(certificate.public_bytes(Encoding.PEM))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context, certificate.public_bytes(Encoding.DER)

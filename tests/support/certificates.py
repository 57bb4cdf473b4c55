"""A certificate for the tests of TLS."""

from tests.support.programs import output_of


def self_signed(folder):
    """The files of a certificate for 127.0.0.1 and of its key. It serves as its own authority."""
    certificate, key = folder / "cert.pem", folder / "key.pem"
    new_key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", key]
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    output_of("openssl", "req", "-x509", *new_key, *subject, "-out", certificate)
    return certificate, key

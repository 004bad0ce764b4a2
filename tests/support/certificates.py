"""A private authority and a certificate for loopback servers."""

import ssl

import trustme


class Certificates:
    def __init__(self, folder):
        authority = trustme.CA()
        issued = authority.issue_cert("localhost", "127.0.0.1")
        self.ca_file = folder / "ca.pem"
        self.key_and_chain_file = folder / "server.pem"
        authority.cert_pem.write_to_path(self.ca_file)
        issued.private_key_and_cert_chain_pem.write_to_path(self.key_and_chain_file)

    def server_context(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.key_and_chain_file)
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.ca_file)

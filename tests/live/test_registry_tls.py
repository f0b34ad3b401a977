"""A schema registry behind TLS, and one that never answers."""

import json
import socket
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import trustme

from conftest import ROOT, Copy

CAPTURE = ROOT / "tests/captured/pg-types-avro"


class Schemas(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"schema": (CAPTURE / "schemas" / f"{self.path.split('/')[-1]}.avsc").read_text()}).encode()
        self.send_response_only(200)
        self.send_header("Content-Length", len(body))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)


def decode(*args):
    return subprocess.run([Copy.cdc, "decode", *args, CAPTURE / "events.bin"], capture_output=True, timeout=120)


def test_a_private_authority_is_trusted_only_when_named(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with HTTPServer(("127.0.0.1", 0), Schemas) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"https://127.0.0.1:{server.server_port}"
        trusting, wary = decode("--registry", url, "--registry-ca", tmp_path / "ca.pem"), decode("--registry", url)
        server.shutdown()
    assert trusting.returncode == 0, trusting.stderr
    assert wary.returncode == 1 and b"--registry-ca" in wary.stderr


def test_a_registry_that_hangs_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = decode("--on-error", "reject", "--registry", f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert done.returncode == 1 and b"timeout" in done.stderr

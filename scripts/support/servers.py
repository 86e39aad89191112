"""The servers that scripts/compare's probes talk to. They are for a private network and mount table."""

import socket
import ssl
import subprocess
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .host import libc
from .recipes import ADDRESS, HOST, TRUST_STORE, UDP_PORT
from .scratch import MS_BIND

# Another address too, since a sandbox may filter by that.
OTHER_HOST, OTHER_ADDRESS = "other.test", "192.0.2.2"
TOKEN = "dummy-token-7d1f"


class Web(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        is_known = self.headers["Authorization"] == f"Bearer {TOKEN}"
        body = b"served, logged in\n" if is_known else b"served\n"
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_DELETE = do_GET

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def certificate(directory: Path, name: str, *options: str) -> None:
    command = "openssl req -config /dev/null -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
    subprocess.run([*command.split(), *files, *options], cwd=directory, check=True, capture_output=True)


def in_background(serve: Callable[[], None]) -> None:
    threading.Thread(target=serve, daemon=True).start()


def serve_web(directory: Path) -> None:
    """HTTPS for both hosts, with a certificate that the system trusts."""
    certificate(
        directory, "ca", "-addext", "basicConstraints=critical,CA:TRUE", "-addext", "keyUsage=keyCertSign"
    )
    names = f"subjectAltName=DNS:{HOST},DNS:{OTHER_HOST}"
    certificate(directory, "server", "-CA", "ca.pem", "-CAkey", "ca.key", "-addext", names)
    (directory / "hosts").write_text(f"127.0.0.1 localhost\n{ADDRESS} {HOST}\n{OTHER_ADDRESS} {OTHER_HOST}\n")
    for name, target in ("hosts", "/etc/hosts"), ("ca.pem", TRUST_STORE):
        libc("mount", bytes(directory / name), target.encode(), None, MS_BIND, None)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    for address in ADDRESS, OTHER_ADDRESS:
        subprocess.run(["ip", "address", "add", f"{address}/32", "dev", "lo"], check=True)
        server = ThreadingHTTPServer((address, 443), Web)
        server.socket = context.wrap_socket(server.socket, server_side=True)
        in_background(server.serve_forever)


def serve_udp() -> None:
    """Answers on both addresses. Call `serve_web` first."""
    for address in ADDRESS, OTHER_ADDRESS:
        server = socket.socket(type=socket.SOCK_DGRAM)
        server.bind((address, UDP_PORT))

        def answer(server: socket.socket = server) -> None:
            while True:
                server.sendto(b"served\n", server.recvfrom(64)[1])

        in_background(answer)


def serve_socket(path: Path) -> None:
    """Stands for a service of the user's, such as ssh-agent."""
    server = socket.create_server(str(path), family=socket.AF_UNIX)

    def answer() -> None:
        while True:
            with server.accept()[0] as client:
                client.sendall(b"served\n")

    in_background(answer)

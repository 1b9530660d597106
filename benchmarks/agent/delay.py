"""A loopback proxy that makes each request wait, as distance would."""

import select
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from socketserver import BaseRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

from tests.servers.object_stores import S3Server


class _Proxy(ThreadingTCPServer):
    request_queue_size = 128
    daemon_threads = True


def _relay(client: socket.socket, server: socket.socket, delay_seconds: float) -> None:
    """HTTP/1.1 is half-duplex, so a request begins when the client sends after the server."""
    for end in (client, server):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    buffer, last = memoryview(bytearray(1 << 20)), server
    while True:
        sender = select.select([client, server], [], [])[0][0]
        if sender is client and last is server:
            time.sleep(delay_seconds)
        if not (count := sender.recv_into(buffer)):
            return
        (server if sender is client else client).sendall(buffer[:count])
        last = sender


@contextmanager
def run_delay_proxy(server: S3Server, delay_seconds: float) -> Iterator[S3Server]:
    class Handler(BaseRequestHandler):
        def handle(self) -> None:
            address = ("127.0.0.1", urlsplit(server.endpoint).port)
            with suppress(ConnectionError), socket.create_connection(address) as upstream:
                _relay(self.request, upstream, delay_seconds)

    with _Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield S3Server(f"http://127.0.0.1:{proxy.server_address[1]}")
        finally:
            proxy.shutdown()

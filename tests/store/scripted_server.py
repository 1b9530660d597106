"""A loopback HTTP server that answers each request with the next reply of a script."""

import threading
from contextlib import contextmanager
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Reply(NamedTuple):
    status: int = 200
    body: bytes = b""
    length: int | None = None
    """Promised in the header; more than the body holds is a download that breaks off."""


class ReceivedRequest(NamedTuple):
    method: str
    path: str
    headers: Message
    body: bytes


DROPPED_CONNECTION = Reply(0)


def make_error_reply(status, code):
    return Reply(status, f"<Error><Code>{code}</Code>\n<Message>As scripted</Message></Error>".encode())


def make_page_reply(keys, next_token=None):
    entries = "".join(
        f"<Contents><Key>{key}</Key><Size>1</Size><LastModified>2027-01-01T00:00:00Z</LastModified></Contents>"
        for key in keys
    )
    continuation = f"<NextContinuationToken>{next_token}</NextContinuationToken>" if next_token else ""
    return Reply(body=f"<ListBucketResult>{entries}{continuation}</ListBucketResult>".encode())


class _Handler(BaseHTTPRequestHandler):
    def send_reply(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(ReceivedRequest(self.command, self.path, self.headers, body))
        reply = self.server.script.pop(0) if self.server.script else make_error_reply(400, "EndOfScript")
        if reply is DROPPED_CONNECTION:
            return
        self.send_response(reply.status)
        self.send_header("Content-Length", str(reply.length or len(reply.body)))
        self.send_header("ETag", '"1"')
        self.send_header("Last-Modified", "Fri, 01 Jan 2027 00:00:00 GMT")
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = send_reply

    def log_message(self, *_):
        pass


@contextmanager
def run_scripted_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.socket.listen(64)
        server.script, server.received = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()

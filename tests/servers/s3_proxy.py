"""A proxy for a test's S3 server that records each request, and can block or deny it.

The caller is the access key that it signed with; the request is signed again with the server's key.
"""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import urllib3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.servers.object_stores import KEY_ID, SECRET

_REPLACED = ("authorization", "host", "x-amz-date", "x-amz-content-sha256", "x-amz-security-token", "expect")
_PER_HOP = ("connection", "transfer-encoding", "content-length")
_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class S3Request(NamedTuple):
    caller: str
    method: str
    path: str
    headers: dict
    body: bytes


class Gate:
    """Blocks the first request that matches, until it is opened."""

    def __init__(self, method, pattern):
        self.matches = lambda request: request.method == method and re.search(pattern, request.path)
        self.request = None
        self.opened = threading.Event()


class S3Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.http = urllib3.PoolManager(retries=False, maxsize=32)
        self.requests = []
        self.is_permitted = lambda request: True
        self._gate = None
        self._lock = threading.Lock()

    @contextmanager
    def block_request(self, method, pattern):
        gate = self._gate = Gate(method, pattern)
        try:
            yield gate
        finally:
            self._gate = None
            gate.opened.set()

    def record_request(self, request):
        with self._lock:
            self.requests.append(request)
            gate = self._gate
            if not gate or gate.request or not gate.matches(request):
                return
            gate.request = request
        gate.opened.wait()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def forward(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        caller = re.search(r"Credential=([^/]+)", headers["authorization"])[1]
        request = S3Request(caller, self.command, self.path, headers, body)
        self.server.record_request(request)
        if not self.server.is_permitted(request):
            self.send_response_only(403)
            self.send_header("Content-Length", len(_DENIED))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else _DENIED)
            return

        forwarded_headers = {
            name: value for name, value in headers.items() if name not in _REPLACED + _PER_HOP
        }
        upstream_request = AWSRequest(self.command, self.server.upstream + self.path, forwarded_headers, body)
        S3SigV4Auth(Credentials(KEY_ID, SECRET), "s3", "us-east-1").add_auth(upstream_request)
        reply = self.server.http.request(
            self.command,
            upstream_request.url,
            body=body,
            headers=dict(upstream_request.headers),
            decode_content=False,
        )
        self.send_response_only(reply.status)
        for name, value in reply.headers.items():
            if name.lower() not in _PER_HOP:
                self.send_header(name, value)
        length = reply.headers.get("Content-Length", 0) if self.command == "HEAD" else len(reply.data)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(reply.data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@contextmanager
def run_s3_proxy(upstream):
    with S3Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()

"""Emulates the kubelets of a few nodes: runs the pods that the scheduler puts there, and serves logs."""

import ssl
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.kubernetes.containers import POD_IP, Container
from tests.servers.control_plane import ApiError

POLL_SECONDS = 0.2
CAPACITY = {"cpu": "64", "memory": "256Gi", "pods": "100"}


class Kubelet(ThreadingHTTPServer):
    """Pods outside `namespaces` stay pending."""

    def __init__(self, plane, directory):
        super().__init__(("127.0.0.1", 0), _LogHandler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(plane.certificate, plane.certificate.with_suffix(".key"))
        self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.plane, self.directory = plane, directory
        self.namespaces = set()
        self.containers = {}
        self.pods = {}
        """As each was when it started. Both are by name, and outlast the pod."""
        self.stopped = threading.Event()
        self._stopping = set()

    def add_node(self, name, labels, taints=()):
        status = {
            "capacity": CAPACITY,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.server_port}},
        }
        node = {"metadata": {"name": name, "labels": labels}, "spec": {"taints": taints}, "status": status}
        self.plane.request("POST", "/api/v1/nodes", node)

    def run_pods(self):
        while not self.stopped.wait(POLL_SECONDS):
            pods = {
                pod["metadata"]["name"]: pod for pod in self.plane.request("GET", "/api/v1/pods")["items"]
            }
            for pod in pods.values():
                if pod["metadata"]["namespace"] in self.namespaces and pod["spec"].get("nodeName"):
                    # The pod may have gone since the list was made.
                    with suppress(ApiError):
                        self._reconcile_pod(pod)
            for name in self.containers.keys() - pods.keys():
                self.containers[name].stop(0)

    def _reconcile_pod(self, pod):
        metadata = pod["metadata"]
        name, phase = metadata["name"], pod["status"]["phase"]
        path = f"/api/v1/namespaces/{metadata['namespace']}/pods/{name}"
        container = self.containers.get(name)
        if container is None and "deletionTimestamp" not in metadata:
            container = self.containers[name] = Container(self.plane, pod, self.directory)
            self.pods[name] = pod
            self._report_status(path, container, "Running", {"running": {}})
        elif container and not container.ended.is_set():
            if "deletionTimestamp" in metadata and name not in self._stopping:
                self._stopping.add(name)
                grace_seconds = metadata["deletionGracePeriodSeconds"]
                threading.Thread(target=container.stop, args=[grace_seconds], daemon=True).start()
        elif container and phase == "Running":
            terminated = container.get_termination_state()
            phase = "Failed" if terminated["exitCode"] else "Succeeded"
            self._report_status(path, container, phase, {"terminated": terminated})
        elif "deletionTimestamp" in metadata:
            self.plane.request("DELETE", path, {"gracePeriodSeconds": 0})

    def _report_status(self, path, container, phase, state):
        ready = phase == "Running"
        container_status = {"name": container.spec["name"], "image": container.spec["image"], "ready": ready}
        conditions = [
            condition
            for condition in self.plane.request("GET", path)["status"]["conditions"]
            if condition["type"] != "Ready"
        ]
        status = {
            "phase": phase,
            "podIP": POD_IP,
            "conditions": [*conditions, {"type": "Ready", "status": str(ready)}],
            "containerStatuses": [container_status | {"state": state}],
        }
        self.plane.request("PATCH", f"{path}/status", {"status": status})


class _LogHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query, container = parse_qs(url.query), self.server.containers[url.path.split("/")[3]]
        self.send_response_only(200)
        self.end_headers()
        sent, is_last = 0, False
        with suppress(OSError):
            while not is_last:
                is_last = "follow" not in query or container.ended.wait(POLL_SECONDS)
                for timestamp, text in container.lines[sent:]:
                    self.wfile.write((f"{timestamp} {text}" if "timestamps" in query else text).encode())
                    sent += 1


@contextmanager
def run_kubelet(plane, directory):
    with Kubelet(plane, directory) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        loop = threading.Thread(target=server.run_pods, daemon=True)
        loop.start()
        try:
            yield server
        finally:
            server.stopped.set()
            loop.join()
            for container in server.containers.values():
                container.stop(0)
                container.ended.wait(30)
            server.shutdown()

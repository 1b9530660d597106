"""A real Kubernetes control plane on loopback: etcd, the API server, the controllers and the scheduler."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import urllib3
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.servers.process import find_free_port, is_listening, run_server
from tests.servers.tools import get_tool_path

CONTROLLERS = "cronjob,job,deployment,replicaset,garbagecollector,serviceaccount"
AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}],
}


class ApiError(OSError):
    pass


@dataclass
class ControlPlane:
    directory: Path
    port: int
    token: str

    @property
    def server(self):
        return f"https://127.0.0.1:{self.port}"

    @property
    def certificate(self):
        return self.directory / "apiserver.crt"

    @property
    def kubeconfig(self):
        """The administrator's kubeconfig file."""
        return self.directory / "kubeconfig"

    @cached_property
    def _http(self):
        return urllib3.PoolManager(ca_certs=str(self.certificate), retries=False, timeout=60, maxsize=8)

    def write_kubeconfig(self, path, token, namespace="default"):
        cluster = {"server": self.server, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.write_text(json.dumps(config))
        return path

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": kind}
        try:
            reply = self._http.request(method, self.server + path, json=body, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise ConnectionError(error) from error
        if reply.status >= 400:
            raise ApiError(f"{method} {path}: {reply.data.decode()}")
        return reply.json() if "json" in reply.headers["Content-Type"] else reply.data.decode()

    def create_token(self, namespace, account):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.request("POST", path, {"spec": {}})["status"]["token"]

    def run_helm(self, *arguments):
        environment = {"HOME": str(self.directory), "PATH": os.defpath}
        command = [get_tool_path("helm"), "--kubeconfig", self.kubeconfig, *arguments]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
        assert result.returncode == 0, result.stderr
        return result

    def read_service_account_requests(self):
        return [json.loads(line) for line in (self.directory / "audit.log").read_text().split("\n")[:-1]]


@contextmanager
def run_control_plane(directory):
    plane = ControlPlane(directory, find_free_port(), secrets.token_hex(16))
    plane.write_kubeconfig(plane.kubeconfig, plane.token)
    (directory / "tokens.csv").write_text(f"{plane.token},admin,admin,system:masters\n")
    (directory / "audit.json").write_text(json.dumps(AUDIT_POLICY))
    (directory / "accounts.key").write_bytes(
        rsa.generate_private_key(65537, 2048).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
    )
    etcd_port = find_free_port()
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{find_free_port()}"
    etcd = [
        *("--data-dir=etcd", f"--listen-client-urls={etcd_url}", f"--advertise-client-urls={etcd_url}"),
        *(f"--listen-peer-urls={peer_url}", f"--initial-advertise-peer-urls={peer_url}"),
        f"--initial-cluster=default={peer_url}",
    ]
    api_server = [
        *(f"--etcd-servers={etcd_url}", "--cert-dir=.", f"--secure-port={plane.port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC"),
        *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        *(f"--service-account-issuer={plane.server}", "--service-cluster-ip-range=10.0.0.0/24"),
        *("--audit-policy-file=audit.json", "--audit-log-path=audit.log"),
        # No controller here would lift a new node's taint, and this etcd cannot stream a list.
        *("--disable-admission-plugins=TaintNodesByCondition", "--feature-gates=WatchList=false"),
        "--kubelet-preferred-address-types=InternalIP",
    ]
    client = [f"--kubeconfig={plane.kubeconfig}", "--secure-port=0", "--leader-elect=false"]

    def check_controllers():
        plane.request("GET", "/api/v1/namespaces/default/serviceaccounts/default")

    with ExitStack() as stack:
        for name, arguments, is_ready in (
            ("etcd", etcd, is_listening(etcd_port)),
            ("kube-apiserver", api_server, lambda: plane.request("GET", "/readyz")),
            ("kube-scheduler", client, lambda: None),
            ("kube-controller-manager", [*client, f"--controllers={CONTROLLERS}"], check_controllers),
        ):
            stack.enter_context(
                run_server([get_tool_path(name), *arguments], directory / f"{name}.log", is_ready, {}, 300)
            )
        yield plane

"""A Kubernetes API client for the CronJobs, Jobs and pods of one release of the Helm chart."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import msgspec
lazy from kubernetes import client, config
lazy from kubernetes.client.exceptions import ApiException
lazy from urllib3.exceptions import HTTPError
lazy from yaml import YAMLError

from coldfold_common.errors import ColdfoldError, TransientError, UsageError, make_missing_extra_error
from coldfold_jobs.kubernetes.objects import NAME_LABEL, RELEASE_LABEL, CronJob, Job, Pod

TIMEOUT_SECONDS = 30
LOG_IDLE_TIMEOUT_SECONDS = 300
"""A log stream that is idle for this long is reopened, since its connection may be dead."""
MAX_REPLY_BYTES = 64 << 20
"""Also limits a log line. The pod list of 1,000 executors, the chart's maximum, is a fraction of it."""
_CHUNK_BYTES = 1 << 16

_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class GoneError(ColdfoldError):
    """The API server returned 404: the object does not exist."""


class _ItemList[Item](msgspec.Struct):
    items: list[Item]


class _ErrorStatus(msgspec.Struct):
    message: str


class Cluster:
    """One namespace of a cluster. Only objects with the chart's labels are listed."""

    def __init__(
        self, kubeconfig: Path | None, context: str | None, namespace: str | None, release: str | None
    ) -> None:
        if importlib.util.find_spec("kubernetes") is None:
            raise make_missing_extra_error("cluster", "`coldfold cluster`")
        configuration = client.Configuration()
        default_namespace = _load_kubeconfig(configuration, kubeconfig, context)
        configuration.retries = False
        self._api = client.ApiClient(configuration)
        self.namespace = namespace or default_namespace
        self._server = configuration.host
        self._core_path = f"/api/v1/namespaces/{quote(self.namespace, safe='')}"
        self._batch_path = f"/apis/batch/v1/namespaces/{quote(self.namespace, safe='')}"
        self._selector = f"{NAME_LABEL}=coldfold" + (f",{RELEASE_LABEL}={release}" if release else "")

    def list_cron_jobs(self) -> list[CronJob]:
        """Return the CronJobs. Raise unless they belong to exactly one release."""
        path = f"{self._batch_path}/cronjobs"
        response = self._request(_ItemList[CronJob], path, labelSelector=self._selector)
        releases = sorted({cron_job.metadata.labels.get(RELEASE_LABEL, "") for cron_job in response.items})
        if not releases:
            raise ColdfoldError(
                f"namespace {self.namespace} has no CronJob labelled {self._selector}: "
                "check --namespace and --release, or install the chart"
            )
        if len(releases) > 1:
            raise UsageError(f"namespace {self.namespace} has {' and '.join(releases)}: give --release")
        return response.items

    def list_jobs(self) -> list[Job]:
        """Return the Jobs, oldest first."""
        response = self._request(_ItemList[Job], f"{self._batch_path}/jobs", labelSelector=self._selector)
        return sorted(response.items, key=lambda job: job.metadata.creation_timestamp)

    def get_job(self, name: str) -> Job:
        """Return the Job, or raise GoneError."""
        return self._request(Job, f"{self._batch_path}/jobs/{name}")

    def create_job(self, body: dict[str, Any]) -> Job:
        """Create a Job from its manifest, and return it with its generated name."""
        return self._request(Job, f"{self._batch_path}/jobs", body)

    def list_pods(self, job: str | None = None) -> list[Pod]:
        """Return the pods of `job`, or of the release, oldest first."""
        selector = self._selector + (f",batch.kubernetes.io/job-name={job}" if job else "")
        response = self._request(_ItemList[Pod], f"{self._core_path}/pods", labelSelector=selector)
        return sorted(response.items, key=lambda pod: pod.metadata.creation_timestamp)

    def stream_log(self, pod: str) -> Iterator[tuple[str, str]]:
        """Yield each log line's timestamp and text, until the container or the connection ends."""
        query = {"container": "coldfold", "follow": "true", "timestamps": "true"}
        with self._translate_errors():
            response = self._send(f"{self._core_path}/pods/{pod}/log", query, None, LOG_IDLE_TIMEOUT_SECONDS)
            for line in self._read_lines(response):
                timestamp, _, text = line.decode(errors="replace").rstrip("\r\n").partition(" ")
                yield timestamp, text

    def _request[Item](
        self, result_type: type[Item], path: str, body: dict[str, Any] | None = None, **query: str
    ) -> Item:
        with self._translate_errors():
            response = self._send(path, query, body, TIMEOUT_SECONDS)
            return msgspec.json.decode(self._read_body(response), type=result_type)

    def _read_body(self, response: Any) -> bytearray:
        body = bytearray()
        for chunk in response.stream(_CHUNK_BYTES, decode_content=True):
            self._append_chunk(body, chunk, response)
        return body

    def _read_lines(self, response: Any) -> Iterator[bytearray]:
        line = bytearray()
        for chunk in response.stream(_CHUNK_BYTES, decode_content=True):
            *endings, rest = chunk.split(b"\n")
            for ending in endings:
                yield line + ending
                line.clear()
            self._append_chunk(line, rest, response)
        if line:
            yield line

    def _append_chunk(self, buffer: bytearray, chunk: bytes, response: Any) -> None:
        if len(buffer) + len(chunk) > MAX_REPLY_BYTES:
            response.close()
            raise ColdfoldError(
                f"{self._server} sent a response or a log line of more than {MAX_REPLY_BYTES >> 20} MiB"
            )
        buffer += chunk

    def _send(self, path: str, query: dict[str, str], body: dict[str, Any] | None, idle_seconds: int) -> Any:
        """Send a request by path, because importing CoreV1Api and BatchV1Api takes over a second."""
        request = self._api.param_serialize(
            "POST" if body else "GET",
            path,
            query_params=list(query.items()),
            header_params={"Content-Type": "application/json"},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = self._api.call_api(*request, _request_timeout=(TIMEOUT_SECONDS, idle_seconds)).response
        if response.status < 300:
            return response
        try:
            cause = msgspec.json.decode(self._read_body(response), type=_ErrorStatus).message
        except ValueError, RecursionError:
            cause = f"{response.status} {response.reason}"
        is_transient = response.status == 429 or response.status >= 500
        error_type = TransientError if is_transient else {404: GoneError}.get(response.status, ColdfoldError)
        raise error_type(f"Kubernetes at {self._server} refused: {cause}")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ApiException as error:
            # The client raises this itself when TLS fails.
            cause = " ".join(str(error.reason).split())
            raise ColdfoldError(f"cannot connect to Kubernetes at {self._server}: {cause}") from error
        except HTTPError as error:
            raise TransientError(f"cannot reach Kubernetes at {self._server}: {error}") from error
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ColdfoldError(f"{self._server} sent an invalid Kubernetes API response: {error}") from error


def _load_kubeconfig(configuration: Any, kubeconfig: Path | None, context: str | None) -> str:
    """Fill `configuration` from the sources that kubectl uses, and return the default namespace."""
    files = str(kubeconfig or os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config"))
    has_kubeconfig = kubeconfig or context or any(map(os.path.exists, files.split(os.pathsep)))
    try:
        if not has_kubeconfig and "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(configuration)
            return _POD_NAMESPACE_FILE.read_text().strip()
        config.load_kube_config(files, context, configuration, persist_config=False)
        contexts = config.kube_config.KubeConfigMerger(files).config
        selected = contexts["contexts"].get_with_name(context or contexts["current-context"])
        return str(selected["context"].safe_get("namespace") or "default")
    except (config.ConfigException, YAMLError, ValueError, TypeError, AttributeError) as error:
        # A YAML error quotes the line, which may contain a token.
        cause = "it is not YAML" if isinstance(error, YAMLError) else error
        raise UsageError(f"cannot use the kubeconfig {files}: {cause}") from error

"""The backend for S3, Google Cloud Storage and Azure Blob Storage, on obstore.

Clients are configured from each cloud's standard environment variables.
"""

import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import cached_property, partial
from itertools import batched
from pathlib import Path
from typing import cast
from urllib.parse import urlsplit

import obstore
from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore, S3Store
lazy from obstore.store import AzureConfig, ClientConfig, GCSCredential, S3Config

from coldfold_common.errors import NotFoundError, UsageError
from coldfold_storage.runtime import REQUESTS_IN_FLIGHT, Runtime
from coldfold_storage.store.aws import load_aws_settings
from coldfold_storage.store.base import (
    KEYS_PER_REQUEST,
    Bucket,
    Bytes,
    ObjectInfo,
    is_valid_key,
    validate_key,
    validate_prefix,
)
from coldfold_storage.store.cloud_errors import RangePastEndError, translate_error

type CloudClient = S3Store | GCSStore | AzureStore
type _ClientSetup = tuple[Callable[..., CloudClient], ClientConfig]

SMALL_WRITE_BYTES = 256 * 1024
"""A larger write is sent without a read timeout."""

_ENDPOINT = re.compile(
    r"https?://([\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?(/[\w./-]*)?", re.IGNORECASE | re.ASCII
)
_CONNECTION_STRING_FIELDS = {
    "account_name": ("accountname", "AZURE_STORAGE_ACCOUNT"),
    "account_key": ("accountkey", "AZURE_STORAGE_KEY"),
    "sas_key": ("sharedaccesssignature", "AZURE_STORAGE_SAS_TOKEN"),
    "endpoint": ("blobendpoint", "AZURE_STORAGE_ENDPOINT"),
}


class CloudStore:
    """A Store in a bucket. It makes one attempt at each request."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._create_client = make_client_factory(bucket)
        self._main_thread_pool = Runtime().create_pool(REQUESTS_IN_FLIGHT)
        timeouts: ClientConfig = {"connect_timeout": "4s", "read_timeout": "60s", "timeout": "1h"}
        self._client = self._send("open", "the repository", lambda: self._create_client(timeouts))

    @cached_property
    def _upload_client(self) -> CloudClient:
        # The read timeout also runs while a body is sent, so it would abort an upload on a slow link.
        return self._create_client({"connect_timeout": "4s", "timeout": "1h"})

    def create(self, key: str, data: Bytes, storage_class: str | None = None) -> None:
        body = memoryview(data).cast("B") if len(data) else b""
        client = self._client if len(body) <= SMALL_WRITE_BYTES else self._upload_client
        attributes = {"Storage-Class": storage_class} if storage_class else None
        self._send(
            "write",
            validate_key(key),
            lambda: obstore.put(client, key, body, mode="create", use_multipart=False, attributes=attributes),
        )

    def get(self, key: str, start: int = 0, end: int | None = None) -> Bytes:
        if end is not None and end <= start:
            self.head(key)  # HTTP has no empty range.
            return b""

        def download() -> Bytes:
            if end is not None:
                return memoryview(obstore.get_range(self._client, key, start=start, end=end))
            options: obstore.GetOptions = {"range": {"offset": start}} if start else {}
            return memoryview(obstore.get(self._client, key, options=options).bytes())

        try:
            return self._send("read", validate_key(key), download)
        except RangePastEndError:
            return b""

    def head(self, key: str) -> ObjectInfo:
        metadata = self._send("read", validate_key(key), lambda: obstore.head(self._client, key))
        return _make_object_info(metadata)

    def list(self, prefix: str) -> Iterator[ObjectInfo]:
        pages = obstore.list(self._client, validate_prefix(prefix) or None, chunk_size=KEYS_PER_REQUEST)
        while page := self._send("list", prefix or "the objects", lambda: next(pages, None)):
            yield from (_make_object_info(metadata) for metadata in page if is_valid_key(metadata["path"]))

    def delete(self, keys: Sequence[str]) -> None:
        for batch in batched(map(validate_key, keys), KEYS_PER_REQUEST, strict=False):
            # Azure and GCS fail on an absent key, and obstore then skips the rest of the batch.
            if not self._try_delete(batch) and len(batch) > 1:
                list(Runtime().map(self._try_delete, ([key] for key in batch)))

    def _try_delete(self, keys: Sequence[str]) -> bool:
        try:
            subject = keys[0] if len(keys) == 1 else "objects"
            self._send("delete", subject, lambda: obstore.delete(self._client, keys))
        except NotFoundError:
            return False
        return True

    def _send[Result](self, verb: str, key: str, call: Callable[[], Result]) -> Result:
        try:
            if threading.current_thread() is threading.main_thread():
                # A wait inside obstore cannot be interrupted, and SIGINT goes to the main thread.
                # A wait without a timeout would miss a signal that arrived just before it.
                future = self._main_thread_pool.submit(call)
                while not wait([future], timeout=0.2).done:
                    pass
                return future.result()
            return call()
        except (BaseError, OSError, ValueError) as error:
            raise translate_error(error, self._bucket, verb, key) from error


def _make_object_info(metadata: obstore.ObjectMeta) -> ObjectInfo:
    return ObjectInfo(metadata["path"], metadata["size"], metadata["last_modified"].timestamp())


def make_client_factory(bucket: Bucket) -> Callable[[ClientConfig], CloudClient]:
    """Read the environment once, and return a client constructor that takes the timeouts."""
    configure = {"s3": _configure_s3, "gs": _configure_gcs, "az": _configure_azure}[bucket.scheme]
    create_client, options = configure(bucket.name)
    return lambda timeouts: create_client(
        prefix=bucket.prefix.removesuffix("/") or None,
        client_options=options | timeouts,
        # RetryingStore retries, above MeteredStore, so that each attempt is counted.
        retry_config={"max_retries": 0},
    )


def _configure_s3(name: str) -> _ClientSetup:
    _reject_line_breaks("AWS_")
    settings = load_aws_settings()
    options = _make_endpoint_options(settings.endpoint)
    config: S3Config = {"region": settings.region, "conditional_put": "etag"}
    if settings.endpoint:
        config["endpoint"] = settings.endpoint.rstrip("/")
    if settings.is_amazon:
        # Object Lock demands a checksum. Some S3-compatible servers refuse one.
        config["checksum_algorithm"] = "SHA256"
    if bundle := os.getenv("AWS_CA_BUNDLE"):
        options["root_certificate"] = Path(bundle).read_bytes()
    return partial(S3Store, name, config=config, credential_provider=settings.credential_provider), options


def _configure_gcs(name: str) -> _ClientSetup:
    emulator = os.getenv("STORAGE_EMULATOR_HOST")
    if not emulator:
        return partial(GCSStore, name), _make_endpoint_options(os.getenv("GOOGLE_BASE_URL"))
    endpoint = emulator if "://" in emulator else f"http://{emulator}"
    # Not skip_signature: writes ignore it, and would ask the instance metadata address for a token.
    credential: GCSCredential = {"token": "emulator", "expires_at": None}
    create_client = partial(GCSStore, name, base_url=endpoint, credential_provider=lambda: credential)
    return create_client, _make_endpoint_options(endpoint)


def _configure_azure(name: str) -> _ClientSetup:
    _reject_line_breaks("AZURE_STORAGE_")
    pairs = (field.partition("=") for field in os.getenv("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    fields = {field.strip().lower(): value.strip() for field, _, value in pairs}
    config = {
        setting: value
        for setting, (field, variable) in _CONNECTION_STRING_FIELDS.items()
        if (value := fields.get(field) or os.getenv(variable))
    }
    if "account_name" not in config and not os.getenv("AZURE_STORAGE_ACCOUNT_NAME"):
        raise UsageError(
            "az:// needs an account: set AZURE_STORAGE_ACCOUNT or AZURE_STORAGE_CONNECTION_STRING"
        )
    if "endpointsuffix" in fields and "account_name" in config:
        config.setdefault("endpoint", f"https://{config['account_name']}.blob.{fields['endpointsuffix']}")
    options = _make_endpoint_options(config.get("endpoint"))
    return partial(AzureStore, name, config=cast("AzureConfig", config)), options


def _reject_line_breaks(prefix: str) -> None:
    """Reject a variable with a line break (from a CRLF file, or from `echo`), on which obstore panics."""
    for name, value in os.environ.items():
        if name.startswith(prefix) and ("\r" in value or "\n" in value):
            raise UsageError(f"{name} contains a line break: remove it")


def _make_endpoint_options(endpoint: str | None) -> ClientConfig:
    if not endpoint:
        return {}
    match = _ENDPOINT.fullmatch(endpoint)
    with suppress(ValueError):  # urlsplit rejects an invalid IPv6 address.
        if match and int(match[2] or 0) <= 65535:
            return {"allow_http": urlsplit(endpoint).scheme == "http"}
    raise UsageError(f"the store's endpoint must look like https://HOST[:PORT], not {endpoint!r}")

"""Parses the value of --repository, and opens its backend. The cloud libraries load only for a bucket."""

import os
import re
from contextlib import suppress
from typing import Literal
from urllib.parse import unquote

from coldfold_common.errors import AlreadyExistsError, ColdfoldError, UsageError
from coldfold_storage.store.base import Bucket, Store
from coldfold_storage.store.filesystem import FilesystemStore
lazy from coldfold_storage.store.aws import load_aws_settings
lazy from coldfold_storage.store.cloud import CloudStore

Provider = Literal["aws", "gcp", "azure"]

_PROVIDERS: dict[str, Provider] = {"s3": "aws", "gs": "gcp", "az": "azure"}
# Also matches restic's "s3:host/bucket" and a URL that lacks a slash, which must not become directories.
_REMOTE = re.compile(r"[a-z][a-z0-9+.-]*://|(s3|gs|az|azure|b2|sftp|rest|rclone|swift|file):", re.IGNORECASE)
_BUCKET = re.compile(r"(s3|gs|az)://([a-z0-9][a-z0-9._-]*)(?:/(.*))?", re.IGNORECASE)


def parse_location(location: str) -> Bucket | str:
    """Return the bucket that `location` names, or the path of a directory."""
    if not location.strip():
        raise UsageError("--repository is empty: give a directory or an s3://, gs:// or az:// URL")
    if location.lower().startswith("file:///"):
        return unquote(location[len("file://") :])
    if not _REMOTE.match(location.strip()):
        return os.path.expanduser(location)
    if match := _BUCKET.fullmatch(location.strip()):
        names = [name for name in (match[3] or "").split("/") if name]
        if all(name.isprintable() and name not in (".", "..") for name in names):
            return Bucket(match[1].lower(), match[2], "".join(f"{name}/" for name in names))
    redacted = re.sub(r"(?<=//).*@", "***@", location)
    raise UsageError(
        f"invalid repository {redacted!r}: give a directory, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or "
        "az://CONTAINER/PREFIX (the address of an S3-compatible server goes in AWS_ENDPOINT_URL)"
    )


def is_filesystem_location(location: str) -> bool:
    """Return True if `location` names a directory."""
    return isinstance(parse_location(location), str)


def get_provider(location: str) -> Provider | None:
    """Return the provider whose price list applies, or None for a directory or an S3-compatible server."""
    parsed = parse_location(location)
    if isinstance(parsed, str) or (parsed.scheme == "s3" and not load_aws_settings().is_amazon):
        return None
    return _PROVIDERS[parsed.scheme]


def open_backend(location: str) -> Store:
    """Open the store at `location` without wrappers, so that it makes one attempt at each request."""
    parsed = parse_location(location)
    return FilesystemStore(parsed) if isinstance(parsed, str) else CloudStore(parsed)


def probe_create_only(store: Store, key: str) -> None:
    """Raise unless the store refuses to overwrite. The caller deletes `key` afterwards, if permitted."""
    store.create(key, b"first")
    with suppress(AlreadyExistsError):
        store.create(key, b"second")
    if store.get(key) != b"first":
        raise ColdfoldError(
            "this store ignores create-only writes (If-None-Match), so two jobs could overwrite each other's "
            "commits: upgrade it or use another one; for Google Cloud Storage use gs://, not its S3 interface"
        )

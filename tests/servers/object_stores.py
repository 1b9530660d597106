"""Object store servers for tests and benchmarks. Each keeps its files in the directory that it is given."""

import base64
import hmac
import json
import os
import sys
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path
from urllib.request import Request, urlopen

from tests.servers.process import find_free_port, is_listening, run_server
from tests.servers.tools import get_tool_path

KEY_ID = "testing"
SECRET = "testing"

OFFLINE_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": KEY_ID,
    "AWS_SECRET_ACCESS_KEY": SECRET,
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AZURE_STORAGE_ACCOUNT": "testing",
    "AZURE_STORAGE_KEY": base64.b64encode(SECRET.encode()).decode(),
    "AZURE_STORAGE_ENDPOINT": "http://127.0.0.1:9/testing",
    "STORAGE_EMULATOR_HOST": "http://127.0.0.1:9",
    "AWS_METADATA_ENDPOINT": "http://127.0.0.1:9",
    "AZURE_MSI_ENDPOINT": "http://127.0.0.1:9",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "GCE_METADATA_IP": "127.0.0.1:9",
    "CHECKPOINT_DISABLE": "1",
    "DO_NOT_TRACK": "1",
}
"""Dummy credentials and dead loopback endpoints, so that nothing asks a real cloud or a metadata address."""


def _generate_bucket_name():
    return f"test-{uuid.uuid4().hex[:12]}"


@dataclass(frozen=True)
class S3Server:
    endpoint: str

    @property
    def environment(self):
        return OFFLINE_ENVIRONMENT | {"AWS_ENDPOINT_URL": self.endpoint}

    def make_client(self):
        import boto3

        session = boto3.Session(KEY_ID, SECRET, region_name="us-east-1")
        return session.client("s3", endpoint_url=self.endpoint)

    def create_bucket(self):
        name = _generate_bucket_name()
        self.make_client().create_bucket(Bucket=name)
        return f"s3://{name}/repository"

    def get_storage_classes(self, location):
        """The class of each object, by its key in the repository."""
        bucket, prefix = location.removeprefix("s3://").split("/", 1)
        pages = (
            self.make_client().get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/")
        )
        return {
            entry["Key"].removeprefix(f"{prefix}/"): entry["StorageClass"]
            for page in pages
            for entry in page.get("Contents", [])
        }


@contextmanager
def run_moto(directory):
    port = find_free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port]
    with run_server(command, directory / "moto.log", is_listening(port), os.environ | OFFLINE_ENVIRONMENT):
        yield S3Server(f"http://127.0.0.1:{port}")


@contextmanager
def run_seaweedfs(directory):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (directory / "identities.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": find_free_port()
        for part in ("master", "volume", "filer", "s3")
        for kind in ("", ".grpc")
    }
    command = [
        *(get_tool_path("weed"), "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-master.telemetry=false", "-master.volumeSizeLimitMB=1024", "-master.raftHashicorp"),
        *("-volume.max=0", "-volume.minFreeSpace=100MiB"),
        *(
            "-s3",
            "-s3.port.iceberg=0",
            "-s3.config=identities.json",
        ),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]

    master = f"http://127.0.0.1:{ports['master.port']}"

    def check_writable():
        is_listening(ports["s3.port"])()
        with urlopen(f"{master}/dir/assign?collection=tests", timeout=5) as reply:
            if "fid" not in json.load(reply):
                raise ConnectionError("no volume yet")

    environment = {"HOME": str(directory), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
    try:
        with run_server(command, directory / "weed.log", check_writable, environment):
            # Buckets share volumes, of which there are few. This write also waits for the 15 seconds for
            # which a new master delays writes, so that no benchmark times them.
            rules = json.dumps({"locations": [{"locationPrefix": "/buckets/", "collection": "tests"}]})
            rules_url = f"http://127.0.0.1:{ports['filer.port']}/etc/seaweedfs/filer.conf?collection=tests"
            urlopen(Request(rules_url, rules.encode(), method="PUT")).close()
            yield S3Server(f"http://127.0.0.1:{ports['s3.port']}")
    finally:
        for name, port in ports.items():
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@dataclass(frozen=True)
class AzureServer:
    address: str

    @property
    def environment(self):
        return OFFLINE_ENVIRONMENT | {"AZURE_STORAGE_ENDPOINT": f"{self.address}/testing"}

    def create_bucket(self):
        name = _generate_bucket_name()
        self._request("PUT", name, restype="container")
        return f"az://{name}/repository"

    def get_storage_classes(self, location):
        from xml.etree import ElementTree

        container, prefix = location.removeprefix("az://").split("/", 1)
        listing = ElementTree.fromstring(self._request("GET", container, comp="list", restype="container"))
        return {
            blob.findtext("Name").removeprefix(f"{prefix}/"): blob.findtext("Properties/AccessTier")
            for blob in listing.iter("Blob")
        }

    def _request(self, method, container, **query):
        """Signed with the shared key; `query` is in alphabetical order."""
        headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        signed = [method, *[""] * 11, *map(":".join, headers.items()), f"/testing/testing/{container}"]
        text = "\n".join([*signed, *map(":".join, query.items())])
        signature = base64.b64encode(hmac.digest(SECRET.encode(), text.encode(), "sha256")).decode()
        url = f"{self.address}/testing/{container}?{'&'.join(map('='.join, query.items()))}"
        headers["Authorization"] = f"SharedKey testing:{signature}"
        with urlopen(Request(url, headers=headers, method=method)) as reply:
            return reply.read()


@contextmanager
def run_azurite(directory):
    port = find_free_port()
    command = [
        *(
            get_tool_path("node"),
            get_tool_path("azurite-blob"),
            "--blobHost",
            "127.0.0.1",
            "--blobPort",
            port,
        ),
        *("--location", directory, "--silent", "--disableTelemetry"),
    ]
    environment = {"AZURITE_ACCOUNTS": f"testing:{OFFLINE_ENVIRONMENT['AZURE_STORAGE_KEY']}"}
    with run_server(command, directory / "azurite.log", is_listening(port), environment):
        yield AzureServer(f"http://127.0.0.1:{port}")

import os
import subprocess
import sys

import pytest

from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_storage.store.base import Bucket
from coldfold_storage.store.locations import get_provider, open_backend, parse_location
from tests.store.scripted_server import Reply, run_scripted_server


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("backups", "backups"),
        ("/mnt/a b/2027:01", "/mnt/a b/2027:01"),
        ("~/backups", os.path.expanduser("~/backups")),
        ("file:///mnt/a%20b", "/mnt/a b"),
        ("s3://bucket", Bucket("s3", "bucket", "")),
        (" S3://bucket/a//b/\r\n", Bucket("s3", "bucket", "a/b/")),
        ("gs://my.bucket/a", Bucket("gs", "my.bucket", "a/")),
        ("az://container/", Bucket("az", "container", "")),
    ],
)
def test_locations(location, expected):
    assert parse_location(location) == expected


@pytest.mark.parametrize(
    "location",
    ["", "s3://", "s3:/bucket", "s3:host/bucket", "s3://b/../x", "https://host/b", "s3://id:SECRET@bucket"],
)
def test_a_mistyped_url_does_not_become_a_directory(location):
    with pytest.raises(UsageError, match="give a directory") as raised:
        open_backend(location)
    assert "SECRET" not in str(raised.value)


def test_providers(monkeypatch):
    assert [get_provider(location) for location in ("/x", "s3://b", "gs://b", "az://b")] == [
        None,
        None,
        "gcp",
        "azure",
    ]
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://s3.eu-west-1.amazonaws.com")
    assert get_provider("s3://b") == "aws"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert get_provider("s3://b") == "aws"


def test_a_profile_gives_keys_region_and_endpoint(monkeypatch, tmp_path):
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "REGION", "DEFAULT_REGION", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with run_scripted_server() as server:
        (tmp_path / "config").write_text(
            f"[profile office]\nregion = eu-north-1\nendpoint_url = {server.url}\n"
            "aws_access_key_id = OFFICE\naws_secret_access_key = testing\n"
        )
        with pytest.raises(ColdfoldError, match="no AWS credentials"):
            open_backend("s3://bucket")
        monkeypatch.setenv("AWS_PROFILE", "absent")
        with pytest.raises(ColdfoldError, match=r"profile \(absent\)"):
            open_backend("s3://bucket")
        monkeypatch.setenv("AWS_PROFILE", "office")
        assert get_provider("s3://bucket") is None
        server.script.append(Reply())
        open_backend("s3://bucket").head("key")
    signature = server.received[0].headers["Authorization"]
    assert "=OFFICE/" in signature and "/eu-north-1/" in signature


@pytest.mark.parametrize(("location", "expected_libraries"), [("backups", set()), ("s3://b", {"obstore"})])
def test_a_backend_imports_only_the_libraries_that_it_needs(location, expected_libraries):
    code = "import sys; from coldfold_storage.store.locations import open_backend; "
    code += f"open_backend({location!r}); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(modules.split()) & {"obstore", "boto3", "botocore"} == expected_libraries


@pytest.mark.parametrize(
    ("variable", "value", "pattern"),
    [
        ("AWS_ENDPOINT_URL", "127.0.0.1:9", "https://HOST"),
        ("AWS_ENDPOINT_URL", "http://127.0.0.1:99999", "https://HOST"),
        ("AWS_ENDPOINT_URL", "http://[:::1]:9", "https://HOST"),
        ("AWS_ACCESS_KEY_ID", "testing\r", "AWS_ACCESS_KEY_ID contains a line break"),
    ],
)
def test_a_mistyped_variable_is_reported(monkeypatch, variable, value, pattern):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=pattern):
        open_backend("s3://bucket")


def test_an_azure_connection_string(azurite_bucket, monkeypatch):
    key, endpoint = os.environ["AZURE_STORAGE_KEY"], os.environ["AZURE_STORAGE_ENDPOINT"]
    for name in ("ACCOUNT", "KEY", "ENDPOINT"):
        monkeypatch.delenv(f"AZURE_STORAGE_{name}")
    with pytest.raises(UsageError, match="AZURE_STORAGE_ACCOUNT"):
        open_backend(azurite_bucket)
    monkeypatch.setenv(
        "AZURE_STORAGE_CONNECTION_STRING",
        f"DefaultEndpointsProtocol=http;AccountName=testing;AccountKey={key};BlobEndpoint={endpoint};",
    )
    assert list(open_backend(azurite_bucket).list("")) == []


@pytest.mark.parametrize(
    ("server", "secret"), [("seaweed", "AWS_SECRET_ACCESS_KEY"), ("azurite", "AZURE_STORAGE_KEY")]
)
def test_real_servers_report_a_missing_bucket_and_a_wrong_key(request, monkeypatch, server, secret):
    location = request.getfixturevalue(f"{server}_bucket")
    missing = open_backend(location.replace("test-", "absent-"))
    for call in (lambda: missing.get("config"), lambda: list(missing.list(""))):
        with pytest.raises(ColdfoldError, match=r"the bucket \S+absent-\w+ does not exist"):
            call()
    monkeypatch.setenv(secret, "d3Jvbmc=")
    with pytest.raises(ColdfoldError, match=secret):
        open_backend(location).get("config")

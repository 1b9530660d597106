import json
import time

import pytest

from coldfold.workflows.doctor import S3Settings, run_doctor
from coldfold_placement.policy import make_policy
from coldfold_storage.runtime import HOUR, MINUTE, Runtime
from coldfold_storage.store.base import AccessDeniedError
from coldfold_storage.store.filesystem import FilesystemStore
from coldfold_storage.store.locations import open_backend, parse_location
from tests.harness import Fleet, run_coldfold
from tests.runtimes import ManualRuntime
from tests.store.scripted_server import make_error_reply, run_scripted_server


def get_results(findings):
    return {finding.check: finding.result for finding in findings}


@pytest.fixture
def directory(tmp_path):
    return Fleet(tmp_path, location=tmp_path / "repository").location


@pytest.mark.parametrize(("server", "provider"), [("moto", "aws"), ("seaweed", "aws"), ("azurite", "azure")])
def test_a_correct_bucket_passes_and_keeps_no_probe(request, tmp_path, server, provider):
    location, policy = request.getfixturevalue(f"{server}_bucket"), make_policy(provider)
    Fleet(tmp_path, location=location, policy=policy)
    report = json.loads(
        run_coldfold("doctor", "--json", repository=location, env={"COLDFOLD_PASSWORD": None}).stdout
    )
    passed = {finding["check"] for finding in report if finding["result"] == "ok"}
    assert passed >= {"access", "repository", "create-only writes", "clock", "deletes"}
    assert passed >= {f"class {storage_class.name}" for storage_class in policy.classes}
    assert {finding["result"] for finding in report} <= {"ok", "not checked"}
    assert not list(open_backend(location).list("probes/"))


def test_a_missing_location_fails_and_is_not_created(tmp_path, moto_bucket):
    assert (
        "is not a directory"
        in run_coldfold("doctor", repository=tmp_path / "absent", expected_exit_code=1).stdout
    )
    assert not (tmp_path / "absent").exists()
    (finding,) = run_doctor("s3://absent", "nas", Runtime())
    assert finding.result == "failed" and "does not exist" in finding.detail
    before_init = get_results(run_doctor(moto_bucket, "nas", Runtime()))
    assert (before_init["repository"], before_init["create-only writes"]) == ("failed", "ok")


@pytest.mark.parametrize(
    ("skew_seconds", "result"), [(20, "ok"), (-5 * MINUTE, "warning"), (2 * HOUR, "failed")]
)
def test_clock_skew_is_graded(directory, skew_seconds, result):
    assert (
        get_results(run_doctor(directory, "nas", ManualRuntime(time=time.time() + skew_seconds)))["clock"]
        == result
    )


def test_an_agent_needs_only_its_own_prefix(directory, monkeypatch):
    def deny(*_):
        raise AccessDeniedError("denied")

    create = FilesystemStore.create
    monkeypatch.setattr(FilesystemStore, "delete", deny)
    monkeypatch.setattr(
        FilesystemStore,
        "create",
        lambda store, key, *rest: (create if key.startswith("probes/nas/") else deny)(store, key, *rest),
    )
    own_results = get_results(run_doctor(directory, "nas", Runtime()))
    assert own_results["deletes"] == "not permitted" and "failed" not in own_results.values()
    assert get_results(run_doctor(directory, "other", Runtime()))["create-only writes"] == "failed"


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        (make_error_reply(403, "AccessDenied"), "not permitted"),
        (make_error_reply(501, "NotImplemented"), "not checked"),
    ],
)
def test_settings_that_cannot_be_read_are_not_called_ok(monkeypatch, reply, result):
    with run_scripted_server() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        server.script += [reply] * 4
        assert set(get_results(S3Settings(parse_location("s3://bucket")).check_all()).values()) == {result}


def make_transition(storage_class):
    return {"Transitions": [{"Days": 30, "StorageClass": storage_class}]}


EXPIRY = {"Expiration": {"Days": 365}}
OLD_VERSIONS = {"NoncurrentVersionExpiration": {"NoncurrentDays": 14}}


@pytest.mark.parametrize(
    ("rule", "lifecycle", "versioning"),
    [
        (EXPIRY, "failed", "warning"),
        (EXPIRY | {"Filter": {"Prefix": "repo"}}, "failed", "warning"),
        (EXPIRY | {"Filter": {"Prefix": "repository/data/"}}, "failed", "warning"),
        (EXPIRY | {"Filter": {"Prefix": "logs/"}}, "ok", "warning"),
        (EXPIRY | {"Filter": {"Prefix": "repository/probes/"}}, "ok", "warning"),
        (EXPIRY | {"Filter": {"Tag": {"Key": "temporary", "Value": "yes"}}}, "ok", "warning"),
        (EXPIRY | {"Status": "Disabled"}, "ok", "warning"),
        (make_transition("DEEP_ARCHIVE"), "failed", "warning"),
        (make_transition("STANDARD_IA"), "warning", "warning"),
        (OLD_VERSIONS | {"Expiration": {"ExpiredObjectDeleteMarker": True}}, "ok", "ok"),
        (OLD_VERSIONS | {"Filter": {"Prefix": "repository/tables/"}}, "ok", "warning"),
    ],
)
def test_lifecycle_rules_of_a_versioned_bucket(moto_server, moto_bucket, rule, lifecycle, versioning):
    bucket, client = parse_location(moto_bucket), moto_server.make_client()
    client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})
    rules = [{"ID": "tidy", "Status": "Enabled", "Filter": {"Prefix": ""}} | rule]
    client.put_bucket_lifecycle_configuration(Bucket=bucket.name, LifecycleConfiguration={"Rules": rules})
    findings = get_results(S3Settings(bucket).check_all())
    assert (findings["lifecycle rules"], findings["versioning"]) == (lifecycle, versioning)


def test_a_public_bucket_fails_until_public_access_is_blocked(moto_server, moto_bucket):
    bucket, client = parse_location(moto_bucket), moto_server.make_client()
    client.put_bucket_acl(Bucket=bucket.name, ACL="public-read")
    assert get_results(S3Settings(bucket).check_all())["public access"] == "failed"
    blocks = ("BlockPublicAcls", "IgnorePublicAcls", "BlockPublicPolicy", "RestrictPublicBuckets")
    client.put_public_access_block(
        Bucket=bucket.name, PublicAccessBlockConfiguration=dict.fromkeys(blocks, True)
    )
    assert get_results(S3Settings(bucket).check_all())["public access"] == "ok"

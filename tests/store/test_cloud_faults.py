"""The cloud store behind its meter and retries, against a server that returns scripted failures."""

import signal
import socket
import subprocess
import sys

import pytest

from coldfold.workflows.exit_codes import EXIT_INTERRUPTED
from coldfold_common.errors import AlreadyExistsError, ColdfoldError, TransientError
from coldfold_storage.store.base import AccessDeniedError, OfflineError, UnreachableError
from coldfold_storage.store.locations import open_backend, probe_create_only
from coldfold_storage.store.metered import MeteredStore
from coldfold_storage.store.retrying import MAX_ATTEMPTS, RetryingStore
from tests.runtimes import NEW_YEAR_2027, ManualRuntime
from tests.servers.process import find_free_port
from tests.store.scripted_server import (
    DROPPED_CONNECTION,
    Reply,
    make_error_reply,
    make_page_reply,
    run_scripted_server,
)

KEY_EXISTS = make_error_reply(412, "PreconditionFailed")
SLOW_DOWN = make_error_reply(503, "SlowDown")


@pytest.fixture
def server(monkeypatch):
    with run_scripted_server() as server:
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "AZURE_STORAGE_ENDPOINT"):
            monkeypatch.setenv(name, server.url)
        yield server


@pytest.fixture
def open_scripted_store(server):
    """Opens a store on a script; at the end, all of it must have been asked for, and metered."""
    opened = []

    def open_scripted_store(*replies, location="s3://bucket/r"):
        server.script += replies
        opened.append(MeteredStore(open_backend(location)))
        return RetryingStore(opened[-1], ManualRuntime())

    yield open_scripted_store
    assert not server.script
    if not any(request.method == "POST" or "list-type" in request.path for request in server.received):
        assert sum(store.usage.requests for store in opened) == len(server.received)


def list_methods(server):
    return [request.method for request in server.received]


@pytest.mark.parametrize(
    ("scheme", "condition", "value", "class_header"),
    [
        ("s3", "If-None-Match", "*", "x-amz-storage-class"),
        ("gs", "x-goog-if-generation-match", "0", "x-goog-storage-class"),
        ("az", "If-None-Match", "*", "x-ms-access-tier"),
    ],
)
def test_a_container_is_one_conditional_request(
    open_scripted_store, server, scheme, condition, value, class_header
):
    open_scripted_store(Reply(), location=f"{scheme}://bucket/r").create("key", bytes(16 << 20), "COLD")
    (request,) = server.received
    assert request.headers["Authorization"]
    assert (request.method, len(request.body)) == ("PUT", 16 << 20)
    assert (request.headers[condition], request.headers[class_header]) == (value, "COLD")


def test_throttled_and_truncated_gets_are_retried(open_scripted_store):
    faults = (
        SLOW_DOWN,
        Reply(500),
        Reply(429),
        make_error_reply(400, "RequestTimeout"),
        DROPPED_CONNECTION,
        Reply(200, b"wh", 5),
    )
    assert open_scripted_store(*faults, Reply(200, b"whole")).get("key") == b"whole"


def test_retries_stop_at_max_attempts(open_scripted_store):
    with pytest.raises(TransientError, match=f"SlowDown.*tried {MAX_ATTEMPTS} times"):
        open_scripted_store(*[SLOW_DOWN] * MAX_ATTEMPTS).get("key")


@pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
def test_a_write_whose_response_was_lost_is_recognised(open_scripted_store, server, scheme):
    same_content = Reply(200, b"ours")
    open_scripted_store(
        DROPPED_CONNECTION, KEY_EXISTS, same_content, same_content, location=f"{scheme}://bucket/r"
    ).create("key", b"ours")
    assert list_methods(server) == ["PUT", "PUT", "HEAD", "GET"]


def test_other_content_of_the_same_size_is_a_conflict(open_scripted_store):
    with pytest.raises(AlreadyExistsError):
        open_scripted_store(KEY_EXISTS, Reply(200, b"them"), Reply(200, b"them")).create("key", b"ours")


def test_an_existing_object_of_another_size_is_not_downloaded(open_scripted_store, server):
    with pytest.raises(AlreadyExistsError):
        open_scripted_store(KEY_EXISTS, Reply(200, b"theirs")).create("key", b"ours")
    assert list_methods(server) == ["PUT", "HEAD"]


def test_a_conflict_with_a_write_that_failed_is_retried(open_scripted_store, server):
    open_scripted_store(make_error_reply(409, "ConditionalRequestConflict"), Reply(404), Reply()).create(
        "key", b"ours"
    )
    assert list_methods(server) == ["PUT", "HEAD", "PUT"]


def test_short_and_empty_pages_are_followed(open_scripted_store):
    store = open_scripted_store(
        make_page_reply(["r/a"], "1"), make_page_reply([], "2"), make_page_reply(["r/b", "r/c"])
    )
    assert [info.key for info in store.list("")] == ["a", "b", "c"]


def test_a_broken_list_neither_repeats_nor_loses_keys(open_scripted_store):
    in_seaweedfs_order = [f"r/{system}/{index:04d}" for system in ("a", "a-b") for index in range(1000)]
    first, second = (
        make_page_reply(in_seaweedfs_order[:1000], "1"),
        make_page_reply(in_seaweedfs_order[1000:]),
    )
    store = open_scripted_store(SLOW_DOWN, first, Reply(200, b"<List", 99), first, second)
    assert [f"r/{info.key}" for info in store.list("")] == in_seaweedfs_order


def test_the_first_key_costs_one_page(open_scripted_store):
    assert (
        next(
            open_scripted_store(make_page_reply([f"r/{index:04d}" for index in range(1000)], "1")).list("")
        ).key
        == "0000"
    )


def make_delete_reply(code=None):
    failure = f"<Error><Key>r/b</Key><Code>{code}</Code><Message>As scripted</Message></Error>"
    second = failure if code else "<Deleted><Key>r/b</Key></Deleted>"
    return Reply(200, f"<DeleteResult><Deleted><Key>r/a</Key></Deleted>{second}</DeleteResult>".encode())


def test_one_key_that_fails_inside_a_bulk_delete_is_noticed(open_scripted_store):
    open_scripted_store(make_delete_reply("InternalError"), make_delete_reply()).delete(["a", "b"])
    with pytest.raises(AccessDeniedError):
        open_scripted_store(make_delete_reply("AccessDenied")).delete(["a", "b"])


def test_an_absent_key_does_not_end_a_delete_on_gcs(server):
    server.script += [make_error_reply(404, "NoSuchKey")] * 100
    open_backend("gs://bucket/r").delete([str(index) for index in range(30)])
    assert len({request.path for request in server.received}) == 30


@pytest.mark.parametrize(
    ("reply", "error_type", "pattern"),
    [
        (make_error_reply(404, "NoSuchBucket"), ColdfoldError, "the bucket s3://bucket does not exist"),
        (
            make_error_reply(403, "InvalidAccessKeyId"),
            ColdfoldError,
            "refused the credentials.*AWS_ACCESS_KEY_ID",
        ),
        (make_error_reply(400, "ExpiredToken"), ColdfoldError, "refused the credentials"),
        (
            make_error_reply(403, "AccessDenied"),
            AccessDeniedError,
            "cannot read key in s3://bucket/r.*not permitted",
        ),
        (make_error_reply(403, "InvalidObjectState"), OfflineError, "offline class"),
        (make_error_reply(403, "RequestTimeTooSkewed"), ColdfoldError, "clock"),
        (make_error_reply(301, "PermanentRedirect"), ColdfoldError, "AWS_REGION"),
        (make_error_reply(501, "NotImplemented"), ColdfoldError, "NotImplemented: As scripted"),
        (Reply(400, b"<html>\n<body>a proxy</body>\n</html>"), ColdfoldError, "HTTP 400"),
    ],
)
def test_a_permanent_failure_is_one_line_and_not_retried(open_scripted_store, reply, error_type, pattern):
    with pytest.raises(ColdfoldError, match=pattern) as raised:
        open_scripted_store(reply).get("key")
    assert type(raised.value) is error_type
    assert "\n" not in str(raised.value)


def test_an_archived_azure_blob_is_offline(open_scripted_store):
    with pytest.raises(OfflineError):
        open_scripted_store(make_error_reply(409, "BlobArchived"), location="az://bucket").get("key")


def test_other_conflicts_are_not_taken_for_an_existing_object(open_scripted_store):
    with pytest.raises(ColdfoldError, match="ContainerBeingDeleted"):
        open_scripted_store(make_error_reply(409, "ContainerBeingDeleted"), location="az://bucket").create(
            "key", b""
        )


def test_an_error_does_not_show_a_sas_token(open_scripted_store, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=2023-11-03&sig=SECRET")
    for script in ([DROPPED_CONNECTION] * MAX_ATTEMPTS, [Reply(400)], [Reply(302)]):
        with pytest.raises(ColdfoldError) as raised:
            open_scripted_store(*script, location="az://bucket").get("key")
        assert "SECRET" not in str(raised.value)


def test_a_wrong_endpoint_fails_within_seconds(monkeypatch):
    endpoint = f"http://127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    runtime = ManualRuntime()
    with pytest.raises(UnreachableError, match=rf"cannot reach {endpoint} \(Connection refused"):
        RetryingStore(open_backend("s3://bucket"), runtime).get("key")
    assert runtime.now() < NEW_YEAR_2027 + 1


def test_a_store_that_has_responded_is_retried_for_minutes(monkeypatch):
    runtime = ManualRuntime()
    with run_scripted_server() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        server.script.append(Reply())
        store = RetryingStore(open_backend("s3://bucket"), runtime)
        store.head("key")
    with pytest.raises(UnreachableError):
        store.head("key")
    assert runtime.now() > NEW_YEAR_2027 + 120


def test_a_store_that_overwrites_is_refused(open_scripted_store):
    with pytest.raises(ColdfoldError, match="ignores create-only"):
        probe_create_only(open_scripted_store(Reply(), Reply(), Reply(200, b"second")), "probe")


def test_ctrl_c_does_not_wait_for_an_unresponsive_server(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(30)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        command = [sys.executable, "-m", "coldfold", "snapshots", "-r", "s3://bucket"]
        # A suite that runs in the background inherits an ignored SIGINT.
        process = subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        with process, silent.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == EXIT_INTERRUPTED

"""The chart and `coldfold cluster` on a real control plane, against SeaweedFS."""

import json
import random
import re
from contextlib import ExitStack, closing, suppress
from urllib.request import urlopen

import pytest

from coldfold_storage import layout
from tests.harness import read_files, run_coldfold
from tests.kubernetes.chart import get_executor_template, render, wait_until
from tests.kubernetes.installation import Installation, create_namespace, install, parse_json_lines
from tests.kubernetes.kubelet import run_kubelet
from tests.servers.control_plane import run_control_plane
from tests.servers.process import find_free_port
from tests.servers.s3_proxy import run_s3_proxy

SPOT_NODES = {
    "eks": ("eks.amazonaws.com/capacityType", "SPOT"),
    "karpenter": ("karpenter.sh/capacity-type", "spot"),
    "gke": ("cloud.google.com/gke-spot", "true"),
    "aks": ("kubernetes.azure.com/scalesetpriority", "spot"),
}
TAINTS = {"eks": ("coldfold/executors", "true"), "gke": SPOT_NODES["gke"], "aks": SPOT_NODES["aks"]}
SMALL_SPARK = [
    *("executors.spot=gke", "executors.cores=1", "executors.max=2", "executors.heapMiB=512"),
    *("driver.heapMiB=512", "metrics.enabled=false", "jobs.gc.extraArgs={--grace=0s}"),
]
NO_SPARK = [*(f"jobs.{job}.engine=local" for job in ("dedup", "gc", "check")), "metrics.enabled=false"]


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with (
        run_control_plane(tmp_path_factory.mktemp("control-plane")) as plane,
        run_kubelet(plane, tmp_path_factory.mktemp("pods")) as started,
    ):
        started.add_node("on-demand", {})
        for preset, (label, value) in SPOT_NODES.items():
            taint = dict(zip(("key", "value"), TAINTS.get(preset, ()), strict=False))
            started.add_node(preset, {label: value}, [taint | {"effect": "NoSchedule"}] if taint else [])
        # Installed first, so that its minute has come by the time a test looks.
        create_namespace(plane, "defaults")
        install(plane, "defaults", "jobs.finalize.schedule=* * * * *")
        yield started


@pytest.fixture
def create_installation(nodes, seaweed_server, seaweed_bucket, tmp_path):
    with ExitStack() as stack:
        proxy = stack.enter_context(run_s3_proxy(seaweed_server.endpoint))

        def create(settings, **config):
            namespace = seaweed_bucket.split("/")[2]
            installation = Installation(nodes, proxy, namespace, seaweed_bucket, tmp_path, settings, **config)
            return stack.enter_context(closing(installation))

        yield create


def make_files(*seeds):
    return {f"file-{seed}": random.Random(seed).randbytes(12_000) for seed in seeds}


def assert_restores(installation, system, snapshot, target):
    run_coldfold("restore", snapshot, "--target", target, repository=installation.fleet.location)
    assert read_files(target / system.source.relative_to("/")) == system.read_files()


def assert_ran_under_its_role(installation):
    requests = [
        request
        for request in installation.plane.read_service_account_requests()
        if request["user"]["username"].startswith(f"system:serviceaccount:{installation.namespace}:")
    ]
    assert {request["user"]["username"].rpartition(":")[2] for request in requests} == {"coldfold-driver"}
    assert [request["requestURI"] for request in requests if request["responseStatus"]["code"] == 403] == []
    assert {"create", "watch", "deletecollection"} <= {request["verb"] for request in requests}


def test_dedup_survives_a_decommissioned_executor(create_installation, tmp_path):
    installation = create_installation(SMALL_SPARK, bucket_entries=64)
    nas, web = (
        installation.fleet.add_system("nas").write_files(make_files(1, 2, 3)),
        installation.fleet.add_system("web").write_files(make_files(3, 4)),
    )
    snapshots = {nas: nas.submit(), web: web.submit()}

    # The index is written by the last stage, so there are shuffle files to hand over.
    with installation.proxy.block_request("PUT", "/tables/index/") as gate:
        dedup = installation.start("run", "dedup")
        decommissioned = installation.wait_for_blocked_pod(gate, dedup)
        [driver] = installation.get_started_pods("dedup")
        [job] = installation.list_jobs("dedup")
        installation.delete_pod(decommissioned)
        installation.wait_until(
            lambda: "Starting block migration" in installation.kubelet.containers[decommissioned].log
        )
        executor_locations = {
            executor["pod"]: (executor["job"], executor["node"])
            for executor in installation.get_status()["executors"]
        }
    log = parse_json_lines(installation.finish(dedup)[0])

    assert executor_locations[decommissioned] == (job["metadata"]["name"], "gke")
    assert installation.get_started_pods("dedup")[driver]["spec"]["nodeName"] == "on-demand"
    assert next(line for line in log if "executors" in line)["executors"] == 2
    assert log[-1]["counts"]["snapshots_planned"] == 2
    secret = installation.plane.request(
        "GET", f"/api/v1/namespaces/{installation.namespace}/secrets/coldfold-spark"
    )
    for name, pod in installation.get_started_pods("executor").items():
        assert pod["metadata"]["ownerReferences"][0]["name"] == driver
        assert pod["spec"]["serviceAccountName"] == "coldfold-worker"
        assert not [
            variable for variable in pod["spec"]["containers"][0]["env"] if "SECRET" in variable["name"]
        ]
        parse_json_lines(installation.kubelet.containers[name].log)
    assert_ran_under_its_role(installation)

    nas.upload(), web.upload()
    assert installation.run("finalize")[-1]["counts"]["snapshots_ready"] == 2
    for system, snapshot in snapshots.items():
        assert_restores(installation, system, snapshot, tmp_path / f"restored-{system.name}")

    executors = installation.get_started_pods("executor").keys()
    assert installation.run("dedup")[-1]["runs"] == []
    assert installation.get_started_pods("executor").keys() == executors
    installation.wait_until(
        lambda: all(installation.kubelet.containers[name].ended.is_set() for name in executors)
    )
    installation.upgrade()
    assert (
        installation.plane.request(
            "GET", f"/api/v1/namespaces/{installation.namespace}/secrets/coldfold-spark"
        )
        == secret
    )


def test_gc_survives_a_killed_executor(create_installation, tmp_path):
    # Or Spark takes a minute to be sure that the pod is gone.
    names = ("apiPollingInterval", "missingPodDetectDelta")
    fast_detection = [rf"spark.settings.spark\.kubernetes\.executor\.{name}=2s" for name in names]
    installation = create_installation([*SMALL_SPARK, *fast_detection, "executors.max=1"])
    small = {f"file-{index:03d}": random.Random(index).randbytes(200) for index in range(150)}
    nas = installation.fleet.add_system("nas").write_files(small)
    old = nas.backup()
    retained = nas.write_files({name: None for index, name in enumerate(small) if index % 10}).backup()
    run_coldfold("forget", old, repository=installation.fleet.location)

    with installation.proxy.block_request("PUT", f"/data/{layout.GC_UPLOADER}/") as gate:
        gc = installation.start("run", "gc")
        killed = installation.wait_for_blocked_pod(gate, gc)
        installation.delete_pod(killed, gracePeriodSeconds=0)
        installation.wait_until(installation.kubelet.containers[killed].ended.is_set)
    report = parse_json_lines(installation.finish(gc)[0])[-1]

    assert report["plan"]["containers_rewritten"] > 0
    assert len(installation.get_started_pods("gc")) == 1
    assert next(iter(installation.get_started_pods("executor"))) == killed
    assert len(installation.get_started_pods("executor")) == 2
    assert not list(installation.fleet.repository.store.list(f"{layout.DATA}nas/"))
    assert_ran_under_its_role(installation)
    assert_restores(installation, nas, retained, tmp_path / "restored")


def test_a_job_that_gets_no_executor_releases_the_lease(create_installation):
    installation = create_installation([*SMALL_SPARK, "executors.nodeSelector.pool=none"])
    installation.fleet.add_system("nas").write_files(make_files(1)).submit()
    dedup = installation.start("run", "dedup")
    [executor] = installation.wait_until(
        lambda: [executor for executor in installation.get_status()["executors"] if executor["detail"]]
    )
    assert executor["detail"].startswith("Unschedulable")

    # The first pod is evicted while Spark waits. The second reads the new settings, and gives up by itself.
    installation.upgrade(executors={"waitMinutes": 0.01})
    [evicted] = installation.get_started_pods("dedup")
    installation.evict_pod(evicted)
    second = installation.wait_until(lambda: list(installation.get_started_pods("dedup"))[1:])[0]
    installation.wait_until(installation.kubelet.containers[second].ended.is_set)
    [job] = installation.list_jobs("dedup")
    installation.plane.request(
        "DELETE", f"/apis/batch/v1/namespaces/{installation.namespace}/jobs/{job['metadata']['name']}"
    )
    output, errors = installation.finish(dedup, expected_exit_code=1)

    assert installation.kubelet.containers[evicted].get_termination_state()["exitCode"] == 143
    assert "stopped by SIGTERM" in [line.get("message") for line in parse_json_lines(output)]
    assert "no executor ran for 0.01 minutes" in installation.kubelet.containers[second].log
    assert "was deleted" in errors
    assert [bool(commit.lease_owner) for commit in installation.list_commits()[1:5]] == [
        True,
        False,
        True,
        False,
    ]


def test_concurrent_jobs_are_serialized_and_none_counts_as_failed(create_installation):
    installation = create_installation([*NO_SPARK, "jobs.finalize.waitBusyMinutes=0"])
    nas = installation.fleet.add_system("nas").write_files(make_files(1))
    nas.backup()
    nas.write_files(make_files(2)).submit()
    before = len(installation.list_commits())

    # The job that acquires the lease is blocked just before it publishes.
    with installation.proxy.block_request("PUT", "/ledger-") as gate:
        started = {job: installation.start("run", job) for job in ("dedup", "gc")}
        first = installation.wait_for_blocked_pod(gate, started["gc"])
        waiter = "gc" if "dedup" in first else "dedup"

        def get_waiter_requests():
            return [
                request for request in list(installation.proxy.requests) if f"-{waiter}-" in request.caller
            ]

        installation.wait_until(
            lambda: sum("heartbeats" in request.path for request in get_waiter_requests()) >= 2
        )
        installation.run("finalize", expected_exit_code=5)
        written = [
            request.path
            for request in get_waiter_requests()
            if request.method != "GET" and request.method != "HEAD"
        ]
        assert [path for path in written if "/commits/" not in path] == []
    for process in started.values():
        installation.finish(process)

    commits = installation.list_commits()[before:]
    assert [bool(commit.lease_owner) for commit in commits] == [True, False, True, False]
    assert [commit.job for commit in commits[2:]] == [waiter, waiter]
    for command in ("dedup", "gc", "finalize"):
        [job] = installation.list_jobs(command)
        assert (job["status"]["succeeded"], job["status"].get("failed", 0)) == (1, 0)
    states = {
        schedule["command"]: [run["state"] for run in schedule["runs"]]
        for schedule in installation.get_status()["schedules"]
    }
    assert states == {"dedup": ["done"], "gc": ["done"], "finalize": ["gave way"], "check": []}


def test_exit_codes_propagate_and_neither_3_nor_6_is_retried(create_installation):
    port = find_free_port()
    installation = create_installation(
        [*NO_SPARK, "metrics.enabled=true", f"metrics.port={port}", "metrics.refreshMinutes=1"]
    )
    installation.fleet.add_system("nas").write_files(make_files(1)).backup()
    store = installation.fleet.repository.store

    store.create(layout.make_receipt_prefix("nas") + "cut", b"not a receipt")
    log = installation.run("finalize", expected_exit_code=3)
    assert [line["level"] for line in log if "was skipped" in line.get("message", "")] == ["warning"]
    store.delete([next(store.list(layout.DATA)).key])
    output, errors = installation.finish(installation.start("run", "check", "--json"), expected_exit_code=6)
    assert json.loads(output)["exit_code"] == 6
    assert '"damage"' in errors

    assert len(installation.get_started_pods("finalize")) == len(installation.get_started_pods("check")) == 1
    table = installation.finish(installation.start("status"))[0]
    assert re.search(r"finalize-now-\w+ +\S+ +done with problems +3", table)
    assert re.search(r"check-now-\w+ +\S+ +failed +6", table)

    # A new pod reads the repository at once.
    installation.delete_pod(next(iter(installation.get_started_pods("metrics"))), gracePeriodSeconds=0)

    def is_damage_exported():
        with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
            return 'coldfold_last_run_damage_found{command="check"} 1' in reply.read().decode()

    installation.wait_until(is_damage_exported)


def test_each_preset_is_scheduled_on_its_own_spot_nodes(nodes):
    path = "/api/v1/namespaces/defaults/pods"
    for preset in (*SPOT_NODES, "any"):
        pod = get_executor_template(render(executors={"spot": preset}))
        nodes.plane.request("POST", path, pod | {"metadata": {"name": preset}})
        node = wait_until(
            lambda preset=preset: nodes.plane.request("GET", f"{path}/{preset}")["spec"].get("nodeName")
        )
        assert node in (SPOT_NODES if preset == "any" else [preset])


def test_with_only_the_required_values_a_schedule_starts_a_pod(nodes):
    def get_scheduled_nodes():
        path = "/api/v1/namespaces/defaults/pods?labelSelector=app.kubernetes.io/component=finalize"
        return {pod["spec"].get("nodeName") for pod in nodes.plane.request("GET", path)["items"]} - {None}

    assert wait_until(get_scheduled_nodes) == {"on-demand"}


def test_usage_errors_are_one_line(nodes, tmp_path):
    plane = nodes.plane

    def get_error_line(*arguments, kubeconfig=plane.kubeconfig, expected_exit_code=1):
        [line] = run_coldfold(
            "cluster", *arguments, env={"KUBECONFIG": kubeconfig}, expected_exit_code=expected_exit_code
        ).stderr.splitlines()
        return line

    create_namespace(plane, "two")
    for release in ("first", "second"):
        install(plane, "two", "jobs.gc.enabled=false", release=release)
    assert "namespace default has no CronJob" in get_error_line("status")
    assert "has first and second: give --release" in get_error_line(
        "run", "dedup", "-n", "two", expected_exit_code=2
    )
    assert "set jobs.gc.enabled" in get_error_line("run", "gc", "-n", "two", "--release", "first")
    worker = plane.write_kubeconfig(
        tmp_path / "worker", plane.create_token("defaults", "coldfold-worker"), "defaults"
    )
    assert 'cannot list resource "cronjobs"' in get_error_line("run", "dedup", kubeconfig=worker)
    assert "nowhere" in get_error_line("status", "--context", "nowhere", expected_exit_code=2)

    stopped = tmp_path / "stopped"
    stopped.write_text(plane.kubeconfig.read_text().replace(f":{plane.port}", f":{find_free_port()}"))
    assert "cannot reach Kubernetes" in get_error_line("status", kubeconfig=stopped)
    for text in ("just words", "token: 'hunter2"):
        (tmp_path / "broken").write_text(text)
        line = get_error_line("status", kubeconfig=tmp_path / "broken", expected_exit_code=2)
        assert "cannot use the kubeconfig" in line
        assert "hunter2" not in line

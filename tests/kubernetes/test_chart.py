import json

import pytest
from typer.main import get_command

from coldfold.cli.main import build_app
from tests.kubernetes.chart import CHART, REQUIRED, get_executor_template, get_job_template, render, run_helm

JOBS = ("dedup", "finalize", "gc", "check")
OWN_TAINT = {"key": "coldfold/executors", "operator": "Exists", "effect": "NoSchedule"}


@pytest.fixture(scope="module")
def defaults():
    return render()


def list_pod_templates(objects):
    metrics = objects["Deployment", "coldfold-metrics"]["spec"]["template"]
    return {job: get_job_template(objects, job) for job in JOBS} | {
        "executor": get_executor_template(objects),
        "metrics": metrics,
    }


@pytest.mark.parametrize("values", [{}, REQUIRED, REQUIRED | {"metrics": {"operator": True}}])
def test_lint(values):
    result = run_helm("lint", "--strict", CHART, values=values)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("preset", "label", "value", "is_tainted"),
    [
        ("eks", "eks.amazonaws.com/capacityType", "SPOT", False),
        ("karpenter", "karpenter.sh/capacity-type", "spot", False),
        ("gke", "cloud.google.com/gke-spot", "true", True),
        ("aks", "kubernetes.azure.com/scalesetpriority", "spot", True),
    ],
)
def test_a_preset_puts_executors_on_spot_nodes_and_nothing_else(preset, label, value, is_tainted):
    pods = list_pod_templates(render(executors={"spot": preset, "nodeSelector": {"zone": "a"}}))
    executor = pods.pop("executor")["spec"]
    taint = {"key": label, "operator": "Equal", "value": value, "effect": "NoSchedule"}
    assert executor["nodeSelector"] == {label: value, "zone": "a"}
    assert executor["tolerations"] == [OWN_TAINT, taint][: 1 + is_tainted]
    for pod in pods.values():
        required = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        not_spot = {"key": label, "operator": "NotIn", "values": [value]}
        [term] = required["nodeSelectorTerms"]
        assert not_spot in term["matchExpressions"]
        assert "tolerations" not in pod["spec"]


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("repository=", "set repository"),
        ("repository=/srv/backups", "/repository"),
        ("image.repository=", "set image.repository"),
        ("image.repository=example.invalid/coldfold:1", "/image/repository"),
        ("executor.max=3", "'executor' not allowed"),
        ("executors.spot=ec2", "/executors/spot"),
        ("executors.min=0", "/executors/min"),
        ("executors.min=17", "executors.min (17) is above executors.max (16)"),
        ("executors.scratchSize=lots", "/executors/scratchSize"),
        ("jobs.gc.schedule=every sunday", "/jobs/gc/schedule"),
        ("jobs.finalize.engine=spark", "'engine' not allowed"),
        ("jobs.dedup.waitBusyMinutes=360", "jobs.dedup.waitBusyMinutes"),
        ("jobs.check.extraArgs={--read-data}", "needs the passphrase"),
        ("env[0].name=COLDFOLD_PASSWORD,env[0].valueFrom.secretKeyRef.name=x", "no job needs the passphrase"),
        ("env[0].name=AWS_SECRET_ACCESS_KEY,env[0].value=x", "would show in every pod spec"),
        (r"spark.settings.spark\.executorEnv\.AZURE_STORAGE_KEY=x", "would show in a ConfigMap"),
        ("spark.settings.cores=3", "cores"),
        ("metrics.overdueAfter={5m}", "/metrics/overdueAfter/0"),
        ("networkPolicy.egressPorts={70000}", "/networkPolicy/egressPorts/0"),
        (f"fullnameOverride={'a' * 44}", "/fullnameOverride"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, named):
    result = run_helm("template", CHART, f"--set={setting}", values=REQUIRED)
    assert result.returncode
    assert named in result.stderr


def test_every_pod_is_unprivileged_and_only_spark_drivers_reach_kubernetes(defaults):
    for name, pod in list_pod_templates(defaults).items():
        [container] = pod["spec"]["containers"]
        assert pod["spec"]["securityContext"]["runAsNonRoot"]
        assert container["securityContext"]["readOnlyRootFilesystem"]
        assert pod["spec"]["automountServiceAccountToken"] == (name in ("dedup", "gc", "check"))
        assert name == "executor" or container["resources"]["limits"]["memory"]
    [rule] = defaults["Role", "coldfold-driver"]["rules"]
    assert rule["resources"] == ["pods"]
    assert "PASSWORD" not in json.dumps(list(defaults.values()))


def test_the_command_line_takes_every_pods_arguments():
    pods = list_pod_templates(render(metrics={"overdueAfter": ["26h", "db1/weekly=8d"]}))
    del pods["executor"]
    for name, pod in pods.items():
        _, *words = pod["spec"]["containers"][0]["args"]
        command = get_command(build_app())
        while not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        parsed = command.make_context(name, [*words, "--repository=s3://b"]).params
        assert parsed.get("wait_busy") or list(parsed["overdue_after"]) == ["26h", "db1/weekly=8d"]


def test_without_spark_there_is_no_role_and_no_secret():
    objects = render(jobs={job: {"engine": "local"} for job in ("dedup", "gc", "check")})
    kinds = {kind for kind, _ in objects}
    assert kinds == {"CronJob", "Deployment", "NetworkPolicy", "Service", "ServiceAccount"}


def test_variables_labels_and_identity_reach_executors_too():
    variable, source = {"name": "AWS_REGION", "value": 'a: "b"\n- c'}, {"secretRef": {"name": "store"}}
    identity = {"azure.workload.identity/client-id": "1"}
    objects = render(
        env=[variable],
        envFrom=[source],
        podLabels={"azure.workload.identity/use": "true", "app.kubernetes.io/component": "other"},
        serviceAccounts={"jobs": {"annotations": identity}},
        spark={"settings": {"spark.rpc.message.maxSize": 2000000, "spark.speculation": True}},
    )
    for name, pod in list_pod_templates(objects).items():
        [container], labels = pod["spec"]["containers"], pod["metadata"]["labels"]
        assert variable in container["env"]
        assert container["envFrom"] == [source]
        assert (labels["azure.workload.identity/use"], labels["app.kubernetes.io/component"]) == (
            "true",
            name,
        )
        account = objects["ServiceAccount", pod["spec"]["serviceAccountName"]]
        assert account["metadata"].get("annotations") == (None if name == "metrics" else identity)
    settings = json.loads(objects["ConfigMap", "coldfold-spark"]["data"]["executors.json"])["settings"]
    assert (settings["spark.rpc.message.maxSize"], settings["spark.speculation"]) == ("2000000", "true")


def test_long_release_names_fit_a_cron_job_and_stay_apart():
    first, second = ({name for _, name in render(release="a" * 52 + last)} for last in "12")
    assert max(map(len, first)) <= 52
    assert not first & second


def test_only_the_metrics_port_is_open_to_other_pods(defaults):
    closed = defaults["NetworkPolicy", "coldfold-all"]["spec"]
    assert closed["policyTypes"] == ["Ingress", "Egress"]
    assert "ingress" not in closed
    spark = defaults["NetworkPolicy", "coldfold-spark"]["spec"]
    assert spark["ingress"] == [{"from": [{"podSelector": spark["podSelector"]}]}]
    for pod in list_pod_templates(defaults).values():
        assert closed["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    [scrapes] = defaults["NetworkPolicy", "coldfold-metrics"]["spec"]["ingress"]
    assert scrapes["ports"] == [{"port": 9464, "protocol": "TCP"}]
    assert ("NetworkPolicy", "coldfold-metrics") not in render(networkPolicy={"metricsFrom": []})


def test_alerts_come_with_the_prometheus_operator(defaults):
    operators = {("ServiceMonitor", "coldfold-metrics"), ("PrometheusRule", "coldfold-alerts")}
    assert not operators & defaults.keys()
    objects = render("--api-versions=monitoring.coreos.com/v1", metrics={"operatorLabels": {"release": "p"}})
    assert {objects[manifest]["metadata"]["labels"]["release"] for manifest in operators} == {"p"}
    selected = objects["ServiceMonitor", "coldfold-metrics"]["spec"]["selector"]["matchLabels"]
    assert selected.items() <= objects["Service", "coldfold-metrics"]["metadata"]["labels"].items()


def test_check_verifies_checksums_within_a_budget_unless_extra_args_select_the_data(defaults):
    def get_verify_arguments(objects):
        (container,) = get_job_template(objects, "check")["spec"]["containers"]
        return [argument for argument in container["args"] if argument.startswith("--verify-")]

    assert get_verify_arguments(defaults) == ["--verify-budget=10", "--verify-limit=1TiB"]
    assert get_verify_arguments(render(verify={"budgetDollars": 0}))[0] == "--verify-budget=0"
    assert get_verify_arguments(render(jobs={"check": {"extraArgs": ["--checksums"]}})) == []

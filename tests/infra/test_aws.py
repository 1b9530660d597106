"""infra/aws, applied to moto, and its policies checked against the requests that the commands really make."""

import json
import random
import re
from types import SimpleNamespace

import boto3
import pytest
import yaml

from coldfold_storage import layout
from tests.harness import read_files, run_coldfold
from tests.infra.iam import Access, is_allowed, list_accesses
from tests.infra.tofu import Tofu
from tests.kubernetes.chart import render
from tests.servers import object_stores
from tests.servers.s3_proxy import run_s3_proxy

BUCKET = "company-backups"
OBJECTS = f"arn:aws:s3:::{BUCKET}/coldfold/"
LONG_NAME = "a" * 100 + ".example"
CREATE_ONLY = {"if-none-match": "*"}
PREFIXES = [value for name, value in vars(layout).items() if name.isupper() and str(value).endswith("/")]
ISSUER = "oidc.example.invalid/id/1"


@pytest.fixture(scope="module")
def aws(tmp_path_factory):
    # Its own moto, since the node role needs AWS's managed policies.
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_IAM_LOAD_MANAGED_POLICIES", "true")
        with object_stores.run_moto(tmp_path_factory.mktemp("moto")) as server:
            yield _apply_module(server, Tofu(tmp_path_factory.mktemp("tofu"), server))


def _apply_module(server, tofu):
    session = boto3.Session(object_stores.KEY_ID, object_stores.SECRET, region_name="us-east-1")
    s3, iam, eks = (session.client(name, endpoint_url=server.endpoint) for name in ("s3", "iam", "eks"))
    eks.create_cluster(
        name="main",
        roleArn="arn:aws:iam::123456789012:role/eks",
        resourcesVpcConfig={"subnetIds": ["subnet-1"]},
    )
    variables = {
        "bucket": BUCKET,
        "systems": ["web", "web-2", LONG_NAME],
        "agent_principals": {"web-2": ["arn:aws:iam::123456789012:role/on-premise"]},
        "cluster_name": "main",
        "oidc_provider_arn": f"arn:aws:iam::123456789012:oidc-provider/{ISSUER}",
        "spot_nodes": {},
    }
    tofu.run("apply", "-auto-approve", **variables)
    bucket_statements = json.loads(s3.get_bucket_policy(Bucket=BUCKET)["Policy"])["Statement"]
    # moto would enforce these without their conditions.
    s3.delete_bucket_policy(Bucket=BUCKET)

    def get_role_statements(role):
        name = f"coldfold-{role}"
        assert iam.list_role_policies(RoleName=name)["PolicyNames"] == ["repository"]
        assert not iam.list_attached_role_policies(RoleName=name)["AttachedPolicies"]
        return iam.get_role_policy(RoleName=name, PolicyName="repository")["PolicyDocument"]["Statement"]

    return SimpleNamespace(
        server=server,
        tofu=tofu,
        outputs=tofu.read_outputs(),
        s3=s3,
        iam=iam,
        eks=eks,
        get_role_statements=get_role_statements,
        bucket_statements=bucket_statements,
    )


def test_the_module_is_valid_and_formatted(aws):
    assert json.loads(aws.tofu.run("validate", "-json").stdout)["diagnostics"] == []
    aws.tofu.run("fmt", "-check", "-diff")


def test_the_bucket_is_private_encrypted_and_versioned_and_deleted_versions_expire(aws):
    s3 = aws.s3
    assert set(s3.get_public_access_block(Bucket=BUCKET)["PublicAccessBlockConfiguration"].values()) == {True}
    [encryption] = s3.get_bucket_encryption(Bucket=BUCKET)["ServerSideEncryptionConfiguration"]["Rules"]
    assert encryption["ApplyServerSideEncryptionByDefault"]["SSEAlgorithm"] == "AES256"
    assert s3.get_bucket_versioning(Bucket=BUCKET)["Status"] == "Enabled"
    [rule] = s3.get_bucket_lifecycle_configuration(Bucket=BUCKET)["Rules"]
    assert rule["NoncurrentVersionExpiration"] == {"NoncurrentDays": 7}
    assert rule["Expiration"] == {"ExpiredObjectDeleteMarker": True}
    assert not rule.get("Transitions")

    administrator = aws.get_role_statements("administrator") + aws.bucket_statements
    assert is_allowed(administrator, Access("s3:GetObject", f"{OBJECTS}config"))
    assert not is_allowed(administrator, Access("s3:GetObject", f"{OBJECTS}config", over_tls=False))
    for action in ("s3:PutObject", "s3:DeleteObject"):
        assert not is_allowed(administrator, Access(action, OBJECTS + layout.make_commit_key(1)))


def test_each_roles_commands_work_within_its_policy(aws, tmp_path):
    sources = {system: tmp_path / system for system in ("web", "web-2")}
    for source in sources.values():
        source.mkdir()
        (source / "shared").write_bytes(random.Random(1).randbytes(200_000))
    (sources["web"] / "brief").write_bytes(random.Random(2).randbytes(8_000_000))
    config = tmp_path / "backup.toml"
    config.write_text(f'[sets.all]\npaths = ["{sources["web-2"]}"]\n')

    roles = ("administrator", "jobs", "metrics", "agent-web", "agent-web-2")
    statements = {role: aws.get_role_statements(role) + aws.bucket_statements for role in roles}

    def list_denied_accesses(request):
        return [
            access for access in list_accesses(request) if not is_allowed(statements[request.caller], access)
        ]

    with run_s3_proxy(aws.server.endpoint) as proxy:
        proxy.is_permitted = lambda request: not list_denied_accesses(request)

        def run_as_role(role, *arguments, **options):
            system = role.removeprefix("agent-")
            env = {
                "AWS_ENDPOINT_URL": proxy.endpoint,
                "AWS_ACCESS_KEY_ID": role,
                "COLDFOLD_SYSTEM": system,
                "COLDFOLD_STATE_DIR": tmp_path / "state" / system,
                **({"COLDFOLD_PASSWORD": None} if role in ("jobs", "metrics") else {}),
            }
            return run_coldfold(*arguments, repository=aws.outputs["repository"], env=env, **options)

        def complete_snapshot(role):
            run_as_role("jobs", "dedup")
            run_as_role(role, "upload")
            run_as_role("jobs", "finalize")

        run_as_role("administrator", "init", "--provider", "aws")
        run_as_role("administrator", "doctor")
        run_as_role("agent-web", "doctor")
        run_as_role(
            "agent-web",
            "submit",
            sources["web"],
            "--accept-shrink",
            "--restores-per-year",
            "50",
            "--keep",
            "30d",
        )
        run_as_role("metrics", "cluster", "metrics")
        complete_snapshot("agent-web")
        [old] = json.loads(run_as_role("agent-web", "snapshots", "--json").stdout)
        (sources["web"] / "brief").unlink()
        run_as_role(
            "agent-web",
            "submit",
            sources["web"],
            "--accept-shrink",
            "--restores-per-year",
            "50",
            "--keep",
            "1y",
        )
        (sources["web-2"] / "own").write_bytes(random.Random(3).randbytes(1_000_000))
        run_as_role("agent-web-2", "tick", "--config", config)
        run_as_role("jobs", "dedup")
        run_as_role("agent-web-2", "tick", "--config", config)
        run_as_role("administrator", "forget", old["id"])
        gc = json.loads(run_as_role("jobs", "gc", "--grace", "0s", "--json").stdout)
        run_as_role("jobs", "check", "--checksums", "--report")
        scrub = json.loads(run_as_role("jobs", "check", "--verify-budget=1e6", "--report", "--json").stdout)
        assert scrub["price"]["containers"] and not scrub["unread"]
        assert all("keyring" in warning for warning in scrub["warnings"])
        run_as_role("metrics", "cluster", "metrics")
        run_as_role("agent-web-2", "restore", "latest", "--target", tmp_path / "restored")
        run_as_role("agent-web-2", "ls", "latest")
        run_as_role("agent-web-2", "status")
        run_as_role("administrator", "check", "--read-data")
        run_as_role("administrator", "key", "rotate")
        run_as_role("administrator", "repair")

    assert gc["plan"]["containers_rewritten"] > 0
    assert read_files(tmp_path / "restored" / sources["web-2"].relative_to("/")) == read_files(
        sources["web-2"]
    )
    assert {request.caller for request in proxy.requests} == set(roles)
    refusals = {
        (request.caller, access.action, access.resource.removeprefix(OBJECTS).split("/")[0])
        for request in proxy.requests
        for access in list_denied_accesses(request)
    }
    # `check` reads the keyring and listings where it may, and `doctor` tries a delete to say whether it can.
    assert refusals == {
        ("jobs", "s3:GetObject", "keys"),
        ("jobs", "s3:GetObject", "listings"),
        ("agent-web", "s3:DeleteObject", "probes"),
        ("agent-web", "s3:DeleteObject", "agents"),
    }
    for role in roles:
        # Or S3 would answer "denied" where the commands expect "not found".
        assert is_allowed(statements[role], Access("s3:ListBucket", f"arn:aws:s3:::{BUCKET}"))


def list_granted_keys(statements, action, headers=CREATE_ONLY):
    """Out of every prefix in the layout, under each of these names."""
    names = ("web", "web-2", layout.GC_UPLOADER)
    keys = [layout.CONFIG, *(f"{prefix}{name}/x" for prefix in PREFIXES for name in names)]
    return {key for key in keys if is_allowed(statements, Access(action, OBJECTS + key, headers))}


def test_an_agent_may_only_create_and_only_under_its_own_prefixes(aws):
    statements = aws.get_role_statements("agent-web")
    actions = {action for statement in statements for action in statement["Action"]}
    assert {action for action in actions if not action.startswith("s3:Get")} == {
        "s3:ListBucket",
        "s3:PutObject",
    }
    assert list_granted_keys(statements, "s3:PutObject") == {
        f"{prefix}web/x" for prefix in layout.AGENT_PREFIXES
    }
    assert not list_granted_keys(statements, "s3:PutObject", headers={})
    assert not list_granted_keys(
        statements, "s3:PutObject", CREATE_ONLY | {"x-amz-storage-class": "DEEP_ARCHIVE"}
    )
    assert f"{layout.LISTINGS}web-2/x" not in list_granted_keys(statements, "s3:GetObject")


def test_jobs_cannot_read_keys_or_file_names_nor_undo_a_commit_nor_delete_versions(aws):
    statements = aws.get_role_statements("jobs")
    assert not [
        key
        for key in list_granted_keys(statements, "s3:GetObject")
        if key.startswith((layout.KEYS, layout.LISTINGS))
    ]
    protected_prefixes = (layout.KEYS, layout.COMMITS, layout.CONFIG, layout.CONFIG_COPIES)
    assert not [
        key for key in list_granted_keys(statements, "s3:DeleteObject") if key.startswith(protected_prefixes)
    ]
    assert not list_granted_keys(statements, "s3:PutObject", headers={})
    assert not list_granted_keys(statements, "s3:DeleteObjectVersion")
    actions = {action for statement in aws.get_role_statements("metrics") for action in statement["Action"]}
    assert actions == {"s3:ListBucket", "s3:GetObject"}


def get_trust_statement(aws, role_arn):
    [statement] = aws.iam.get_role(RoleName=role_arn.split("/")[1])["Role"]["AssumeRolePolicyDocument"][
        "Statement"
    ]
    return statement


def test_each_system_has_its_own_trust_policy(aws):
    agents = aws.outputs["agents"]
    assert agents["web-2"]["user"] is None
    assert "role/on-premise" in str(get_trust_statement(aws, agents["web-2"]["role"])["Principal"])
    for system in ("web", LONG_NAME):
        user = aws.iam.get_user(UserName=agents[system]["user"])["User"]
        assert get_trust_statement(aws, agents[system]["role"])["Principal"]["AWS"] in (
            user["Arn"],
            [user["Arn"]],
        )
        assert len(user["UserName"]) <= 64
        assert not aws.iam.list_access_keys(UserName=user["UserName"])["AccessKeyMetadata"]


def test_the_helm_values_give_each_service_account_a_role_that_trusts_it(aws):
    objects = render("--namespace=coldfold", release="any-name", **yaml.safe_load(aws.outputs["helm_values"]))
    accounts = {name: manifest for (kind, name), manifest in objects.items() if kind == "ServiceAccount"}
    assert len(accounts) == 3
    for name, account in accounts.items():
        trust = get_trust_statement(aws, account["metadata"]["annotations"]["eks.amazonaws.com/role-arn"])
        assert f"system:serviceaccount:coldfold:{name}" in trust["Condition"]["StringEquals"][f"{ISSUER}:sub"]


def test_the_node_group_is_spot_and_keeps_other_pods_out(aws):
    group = aws.eks.describe_nodegroup(clusterName="main", nodegroupName="coldfold-executors")["nodegroup"]
    assert (group["capacityType"], group["subnets"]) == ("SPOT", ["subnet-1"])
    assert group["taints"] == [{"key": "coldfold/executors", "value": "true", "effect": "NO_SCHEDULE"}]


def test_pod_identity_is_planned_for_the_charts_service_accounts(aws):
    """moto has no Pod Identity to apply it to."""
    planned = aws.tofu.plan_resources(bucket="other", cluster_name="main")
    associated = {
        resource["service_account"] for address, resource in planned.items() if "association" in address
    }
    assert associated == {name for kind, name in render() if kind == "ServiceAccount"}
    [trust] = json.loads(planned['aws_iam_role.pods["jobs"]']["assume_role_policy"])["Statement"]
    assert trust["Principal"] == {"Service": "pods.eks.amazonaws.com"}
    assert not [address for address in planned if "node" in address]


def test_names_that_would_widen_a_policy_are_refused(aws):
    refusal = aws.tofu.run(
        "plan", expected_exit_code=1, bucket=BUCKET, systems=["web*"], prefix="a/*", spot_nodes={}
    ).stderr
    assert set(re.findall(r'variable "(\w+)"', refusal)) == {"systems", "prefix", "spot_nodes"}

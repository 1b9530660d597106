"""Tests a store as an agent would use it, and looks for bucket settings that would lose data or cost money.

It needs no passphrase. A setting that the credentials may not read is reported as such, not as a failure.
"""

import os
import shutil
from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
lazy import boto3
lazy from botocore.config import Config as BotoConfig
lazy from botocore.exceptions import BotoCoreError, ClientError

from coldfold_common.errors import ColdfoldError, UsageError
from coldfold_storage import layout
from coldfold_storage.policy import GB
from coldfold_storage.repository import Repository, open_repository
from coldfold_storage.runtime import MINUTE, Runtime
from coldfold_storage.store.aws import load_aws_settings
from coldfold_storage.store.base import AccessDeniedError, Bucket, Store
from coldfold_storage.store.locations import open_backend, parse_location, probe_create_only
from coldfold_storage.store.retrying import RetryingStore
from coldfold_storage.timeouts import Timeouts

SKEW_WARNING_SECONDS = MINUTE
LOW_SPACE_BYTES = GB

_OFFLINE_CLASSES = ("GLACIER", "DEEP_ARCHIVE")
_DISPOSABLE_PREFIXES = (layout.PROBES, layout.REPORTS)
_PUBLIC_GRANTEES = ("/AllUsers", "/AuthenticatedUsers")
_NOT_CONFIGURED_CODES = (
    "NoSuchLifecycleConfiguration",
    "NoSuchPublicAccessBlockConfiguration",
    "NoSuchBucketPolicy",
    "ObjectLockConfigurationNotFoundError",
)

type DoctorResult = Literal["ok", "warning", "failed", "not permitted", "not checked"]
type _Diagnosis = tuple[DoctorResult, str]
type _LifecycleRule = dict[str, Any]


class DoctorFinding(Struct, frozen=True):
    """The result of one check, with its cause or remedy in `detail`."""

    check: str
    result: DoctorResult
    detail: str


def run_doctor(location: str, system: str, runtime: Runtime) -> list[DoctorFinding]:
    """Run the checks that apply to `location`. Probe objects are written under the prefixes of `system`."""
    parsed = parse_location(location)
    try:
        if isinstance(parsed, str) and not os.path.isdir(parsed):
            raise ColdfoldError(f"{parsed} is not a directory: check the path, and that it is mounted")
        backend = open_backend(location)
        store = RetryingStore(backend, runtime)
        next(store.list(layout.COMMITS), None)
    except UsageError:
        raise
    except ColdfoldError as error:
        return [DoctorFinding("access", "failed", str(error))]
    findings = [DoctorFinding("access", "ok", "the store responds and accepts the credentials")]

    repository = None
    try:
        repository = open_repository(location, runtime, backend)
        findings.append(DoctorFinding("repository", "ok", f"its id is {repository.config.id}"))
    except ColdfoldError as error:
        findings.append(DoctorFinding("repository", "failed", str(error)))

    s3 = S3Settings(parsed) if isinstance(parsed, Bucket) and parsed.scheme == "s3" else None
    findings += _StoreProbes(store, system, runtime, s3).run_probes(repository)
    if s3:
        return findings + s3.check_all()
    if isinstance(parsed, Bucket):
        detail = "only read on S3: review lifecycle rules, versioning, soft delete and public access"
        return [*findings, DoctorFinding("bucket settings", "not checked", detail)]
    free_bytes = shutil.disk_usage(parsed).free
    result: DoctorResult = "ok" if free_bytes >= LOW_SPACE_BYTES else "warning"
    return [*findings, DoctorFinding("free space", result, f"{free_bytes / GB:,.1f} GiB")]


class _StoreProbes:
    """Writes, reads and deletes small objects. BatchGC sweeps those that the credentials cannot delete."""

    def __init__(self, store: Store, system: str, runtime: Runtime, s3: S3Settings | None) -> None:
        self._store, self._runtime, self._s3 = store, runtime, s3
        self._key = layout.make_probe_prefix(system) + runtime.generate_name()
        self._report_key = f"{layout.AGENTS}{system}/probe-{runtime.generate_name()}"
        self._written_keys = [self._key]

    def run_probes(self, repository: Repository | None) -> Iterator[DoctorFinding]:
        start_time, check = self._runtime.now(), "create-only writes"
        timeouts = repository.timeouts if repository else Timeouts()
        try:
            probe_create_only(self._store, self._key)
            yield DoctorFinding(check, "ok", "a second write to one key was refused")
            yield DoctorFinding("clock", *self._check_clock(start_time, timeouts.clock_skew_seconds))
        except AccessDeniedError as error:
            yield DoctorFinding(check, "failed", f"{error}; an agent's role must match --system")
            return
        except ColdfoldError as error:
            yield DoctorFinding(check, "failed", str(error))
        for name in repository.config.policy.class_labels if repository else ():
            yield DoctorFinding(f"class {name}", *self._probe_storage_class(name))
        yield DoctorFinding("agent reports", *self._probe_agent_reports())
        yield DoctorFinding("deletes", *self._probe_delete())

    def _write_and_read(self, key: str, storage_class: str | None = None) -> None:
        self._store.create(key, b"probe", storage_class)
        self._written_keys.append(key)
        if (content := bytes(self._store.get(key))) != b"probe":
            raise ColdfoldError(f"{key} was read back as {content[:20]!r}, expected b'probe'")

    def _probe_agent_reports(self) -> _Diagnosis:
        try:
            self._write_and_read(self._report_key)
        except ColdfoldError as error:
            remedy = f"`status` cannot expect this system's sets until it may write under {layout.AGENTS}"
            return "warning", f"{error}; {remedy}"
        return "ok", "written and read back"

    def _check_clock(self, start_time: float, max_skew_seconds: float) -> _Diagnosis:
        write_time = self._store.head(self._key).modified
        # The write happened between `start_time` and now, so a slow store is not mistaken for a wrong clock.
        skew_seconds = min(max(write_time, start_time), self._runtime.now()) - write_time
        if abs(skew_seconds) <= SKEW_WARNING_SECONDS:
            return "ok", "within a minute of the store's"
        skew = f"{abs(skew_seconds) / MINUTE:,.0f} minutes {'ahead of' if skew_seconds > 0 else 'behind'}"
        result: DoctorResult = "failed" if abs(skew_seconds) > max_skew_seconds else "warning"
        return result, f"{skew} the store's: turn on time synchronisation"

    def _probe_storage_class(self, name: str) -> _Diagnosis:
        key = f"{self._key}-{name}"
        try:
            self._write_and_read(key, name)
        except ColdfoldError as error:
            return "failed", str(error)
        if self._s3 and (actual_class := self._s3.get_storage_class(key)) not in (None, name):
            return "warning", f"stored as {actual_class}, so the price list does not fit this store"
        return "ok", "written and read back"

    def _probe_delete(self) -> _Diagnosis:
        try:
            self._store.delete(self._written_keys)
        except AccessDeniedError:
            return "not permitted", "correct for an agent; `gc` needs credentials that can delete"
        except ColdfoldError as error:
            return "failed", str(error)
        return "ok", "permitted, which `gc` needs and an agent does not"


class _UnreadableSettingError(Exception):
    """A bucket setting could not be read. The arguments are a `_Diagnosis`."""


class S3Settings:
    """Reads and evaluates the configuration of an S3 bucket, through boto3."""

    def __init__(self, bucket: Bucket) -> None:
        settings = load_aws_settings()
        config = BotoConfig(connect_timeout=5, read_timeout=15, retries={"total_max_attempts": 2})
        self._bucket = bucket
        self._client = boto3.Session().client(
            "s3", settings.region, endpoint_url=settings.endpoint, config=config
        )

    def get_storage_class(self, key: str) -> str | None:
        """Return the class in which the server stored `key`, or None if that cannot be read."""
        try:
            response = self._call("head_object", Key=self._bucket.prefix + key)
        except _UnreadableSettingError:
            return None
        return str(response.get("StorageClass", "STANDARD"))

    def check_all(self) -> list[DoctorFinding]:
        """Return at least one finding for each setting."""
        findings = []
        for check, diagnoses in (
            ("lifecycle rules", self._check_lifecycle()),
            ("versioning", self._check_versioning()),
            ("object lock", self._check_object_lock()),
            ("public access", self._check_public_access()),
        ):
            try:
                findings += [DoctorFinding(check, *diagnosis) for diagnosis in diagnoses]
            except _UnreadableSettingError as error:
                findings.append(DoctorFinding(check, *error.args))
        return findings

    def _check_lifecycle(self) -> Iterator[_Diagnosis]:
        rules = filter(self._applies_to_backups, self._load_rules())
        diagnoses = [diagnosis for rule in rules for diagnosis in _check_rule(rule)]
        yield from diagnoses or [("ok", "none deletes or moves the repository's objects")]

    def _check_versioning(self) -> Iterator[_Diagnosis]:
        status = self._call("get_bucket_versioning").get("Status")
        if not status:
            yield "ok", "off: a deleted object is not billed, and cannot be recovered"
        elif any(map(self._expires_all_old_versions, self._load_rules())):
            yield "ok", f"{status.lower()}, and old versions expire"
        else:
            yield "warning", "what `gc` deletes stays billed: add a rule that expires noncurrent versions"

    def _check_object_lock(self) -> Iterator[_Diagnosis]:
        if "Rule" in self._call("get_object_lock_configuration").get("ObjectLockConfiguration", {}):
            yield "warning", "what `gc` deletes is billed until its retention ends, which `costs` leaves out"
        else:
            yield "ok", "no default retention"

    def _check_public_access(self) -> Iterator[_Diagnosis]:
        blocks = self._call("get_public_access_block").get("PublicAccessBlockConfiguration", {})
        risk = "anyone can cause charges or attack the passphrase; turn on Block Public Access"
        if not blocks.get("IgnorePublicAcls") and any(
            grant["Grantee"].get("URI", "").endswith(_PUBLIC_GRANTEES)
            for grant in self._call("get_bucket_acl").get("Grants", [])
        ):
            yield "failed", f"the bucket's ACL is public: {risk}"
        elif not blocks.get("RestrictPublicBuckets") and (
            self._call("get_bucket_policy_status").get("PolicyStatus", {}).get("IsPublic")
        ):
            yield "failed", f"the bucket's policy is public: {risk}"
        else:
            yield "ok", "the bucket is private"

    def _load_rules(self) -> Iterator[_LifecycleRule]:
        """Yield the enabled lifecycle rules, except those that filter by tag: Coldfold sets no tags."""
        for rule in self._call("get_bucket_lifecycle_configuration").get("Rules", []):
            if rule["Status"] == "Enabled" and not {"Tag", "Tags"} & set(_get_conditions(rule)):
                yield rule

    def _applies_to_backups(self, rule: _LifecycleRule) -> bool:
        rule_prefix, prefix = _get_conditions(rule).get("Prefix", ""), self._bucket.prefix
        if rule_prefix.startswith(prefix):
            return not rule_prefix.removeprefix(prefix).startswith(_DISPOSABLE_PREFIXES)
        return prefix.startswith(rule_prefix)

    def _expires_all_old_versions(self, rule: _LifecycleRule) -> bool:
        expiry, conditions = rule.get("NoncurrentVersionExpiration"), _get_conditions(rule)
        # No object has a second version, so a rule that keeps the newest few keeps everything.
        return (
            bool(expiry and not expiry.get("NewerNoncurrentVersions"))
            and self._bucket.prefix.startswith(conditions.get("Prefix", ""))
            and set(conditions) <= {"Prefix"}
        )

    def _call(self, operation: str, **arguments: str) -> dict[str, Any]:
        """Return the response of the S3 `operation`, which is empty if the setting is not configured."""
        try:
            return dict(getattr(self._client, operation)(Bucket=self._bucket.name, **arguments))
        except ClientError as error:
            if (code := error.response["Error"].get("Code")) in _NOT_CONFIGURED_CODES:
                return {}
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 403:
                raise _UnreadableSettingError("not permitted", "run doctor as an administrator") from error
            raise _UnreadableSettingError("not checked", f"{error.operation_name} returned {code}") from error
        except BotoCoreError as error:
            raise _UnreadableSettingError("not checked", str(error)) from error


def _get_conditions(rule: _LifecycleRule) -> dict[str, Any]:
    conditions: dict[str, Any] = rule.get("Filter") or {"Prefix": rule.get("Prefix", "")}
    return {name: value for name, value in conditions.get("And", conditions).items() if value}


def _check_rule(rule: _LifecycleRule) -> Iterator[_Diagnosis]:
    name = f"rule {rule.get('ID', '')!r}"
    if any(rule.get("Expiration", {}).get(field) for field in ("Days", "Date")):
        yield "failed", f"{name} deletes objects by age, though new snapshots share old blocks: remove it"
    for target in (transition["StorageClass"] for transition in rule.get("Transitions", [])):
        if target in _OFFLINE_CLASSES:
            yield "failed", f"{name} moves objects to {target}, where restores cannot read them: remove it"
        else:
            yield "warning", f"{name} moves objects to {target}, which overrides Coldfold's choice of class"

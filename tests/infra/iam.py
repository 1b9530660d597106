"""What S3 would ask of IAM for a request, and what a set of policy statements would answer.

It knows only the grammar that infra/aws uses, and raises on anything else.
"""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree import ElementTree

_BUCKET_READS = {
    "list-type": "s3:ListBucket",
    "acl": "s3:GetBucketAcl",
    "lifecycle": "s3:GetLifecycleConfiguration",
    "object-lock": "s3:GetBucketObjectLockConfiguration",
    "policyStatus": "s3:GetBucketPolicyStatus",
    "publicAccessBlock": "s3:GetBucketPublicAccessBlock",
    "versioning": "s3:GetBucketVersioning",
}
_OBJECT_ACTIONS = {
    "GET": "s3:GetObject",
    "HEAD": "s3:GetObject",
    "PUT": "s3:PutObject",
    "DELETE": "s3:DeleteObject",
}
_OPERATORS = {
    "Null": lambda actual, values: str(actual is None).lower() in values,
    "Bool": lambda actual, values: actual in values,
    "StringNotEquals": lambda actual, values: actual not in values,
}


class Access(NamedTuple):
    action: str
    resource: str
    headers: dict = {}
    over_tls: bool = True


def list_accesses(request):
    url = urlsplit(request.path)
    path, query = unquote(url.path).strip("/"), parse_qs(url.query, keep_blank_values=True)
    resource = f"arn:aws:s3:::{path}"
    if "/" in path:
        assert not query and not {"x-amz-copy-source", "x-amz-tagging", "x-amz-acl"} & set(request.headers)
        return [Access(_OBJECT_ACTIONS[request.method], resource, request.headers)]
    if (request.method, list(query)) == ("POST", ["delete"]):
        body = ElementTree.fromstring(request.body)
        assert not body.findall(".//{*}VersionId")
        return [Access("s3:DeleteObject", f"{resource}/{key.text}") for key in body.findall(".//{*}Key")]
    assert request.method == "GET", request
    [action] = (_BUCKET_READS[name] for name in query if name in _BUCKET_READS)
    return [Access(action, resource)]


def is_allowed(statements, access):
    return {statement["Effect"] for statement in statements if _applies(statement, access)} == {"Allow"}


def _applies(statement, access):
    assert set(statement) <= {"Sid", "Effect", "Principal", "Action", "Resource", "Condition"}
    assert statement.get("Principal", "*") == "*"
    context = {f"s3:{name}": value for name, value in access.headers.items()}
    context["aws:SecureTransport"] = str(access.over_tls).lower()
    return (
        _matches(statement["Action"], access.action)
        and _matches(statement["Resource"], access.resource)
        and all(
            _OPERATORS[operator](context.get(key), _to_list(values))
            for operator, tests in statement.get("Condition", {}).items()
            for key, values in tests.items()
        )
    )


def _to_list(values):
    return [values] if isinstance(values, str) else values


def _matches(patterns, text):
    return any(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), text) for pattern in _to_list(patterns))

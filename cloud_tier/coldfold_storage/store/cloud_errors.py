"""Translates obstore's errors, which carry the HTTP status and the error code only as text."""

import re

from obstore import exceptions

from coldfold_common.errors import AlreadyExistsError, ColdfoldError, NotFoundError, TransientError
from coldfold_storage.store.base import AccessDeniedError, Bucket, OfflineError, UnreachableError

_STATUS = re.compile(r"status code: (\d{3})")
_CODE = re.compile(r"<Code>(\w{1,100})</Code>|\(code: (\w{1,100})\)")
_MESSAGE = re.compile(r"<Message>([^<\n]*)")
_SERVER = re.compile(r"https?://[^/?\s]{1,300}")
_QUERY = re.compile(r"\?\S+")

_NO_BUCKET_CODES = {"NoSuchBucket", "ContainerNotFound"}
_EXISTS_CODES = {
    "",
    "PreconditionFailed",
    "ConditionalRequestConflict",
    "BlobAlreadyExists",
    "ConditionNotMet",
}
_OFFLINE_CODES = {"InvalidObjectState", "BlobArchived", "BlobBeingRehydrated"}
_TRANSIENT_CODES = {
    "RequestTimeout",
    "SlowDown",
    "OperationAborted",
    "InternalError",
    "ServiceUnavailable",
    "IncompleteBody",
    "BadDigest",
}
_AUTHENTICATION_CODES = {
    *("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"),
    *("AuthenticationFailed", "InvalidAuthenticationInfo", "AuthenticationRequired"),
}
_WRONG_REGION_CODES = {
    "PermanentRedirect",
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
}
_NETWORK_REASONS = {
    "TimedOut": "the request timed out",
    "InvalidCertificate": "its certificate is not trusted, has expired or names another host",
    "InvalidMessage": "it does not support HTTPS",
}
_CREDENTIAL_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT and AZURE_STORAGE_KEY",
}


class RangePastEndError(ColdfoldError):
    """A ranged read starts at or after the end of the object."""


def translate_error(error: Exception, bucket: Bucket, verb: str, key: str) -> ColdfoldError:
    """Return the Coldfold error for a failed request. Only a TransientError is retried."""
    text, _, debug = str(error).partition("\n\nDebug source:")
    status = int(match[1]) if (match := _STATUS.search(text)) else 0
    code = match[1] or match[2] if (match := _CODE.search(text)) else ""
    context = f"cannot {verb} {key} in {bucket}"
    cause = _extract_cause(text, status, code)
    credential_variables = _CREDENTIAL_VARIABLES[bucket.scheme]

    if "Error performing token request" in text:
        message = f"cannot get credentials for {bucket}: check {credential_variables} ({cause})"
        if status >= 500 or status == 429:
            return TransientError(message)
        return ColdfoldError(message) if status else UnreachableError(message)
    if code in _NO_BUCKET_CODES:
        return ColdfoldError(
            f"the bucket {bucket.scheme}://{bucket.name} does not exist: check its name, or create it"
        )
    if code in _OFFLINE_CODES:
        return OfflineError(
            f"{context}: it is in an offline class; restore it with the provider's tools, "
            "and remove the lifecycle rule that moved it"
        )
    # obstore reports every HTTP 409 as an existing object.
    if (
        isinstance(error, exceptions.AlreadyExistsError | exceptions.PreconditionError)
        and code in _EXISTS_CODES
    ):
        return AlreadyExistsError(key)
    if isinstance(error, FileNotFoundError) and verb in ("read", "delete"):
        return NotFoundError(key)
    if status == 416 or "StartTooLarge" in debug:
        return RangePastEndError(context)
    if code == "RequestTimeTooSkewed":
        return ColdfoldError(f"{context}: this host's clock is too far from the store's; synchronise it")
    if code in _WRONG_REGION_CODES or "redirect without LOCATION" in text:
        return ColdfoldError(f"{context}: the bucket is in another region; set AWS_REGION to it")
    if code in _AUTHENTICATION_CODES or status == 401 or "failed to authenticate" in text:
        return ColdfoldError(
            f"{bucket} refused the credentials ({code or status}): check {credential_variables}"
        )
    if status == 403 or code == "AccessDenied":
        return AccessDeniedError(f"{context}: not permitted with these credentials ({cause})")
    if code in _TRANSIENT_CODES or status in (408, 429) or (status >= 500 and status != 501):
        return TransientError(f"{context}: {cause}")
    if not status and "HttpError" in debug:
        return _make_network_error(text, debug, context)
    return ColdfoldError(f"{context}: {cause}")


def _extract_cause(text: str, status: int, code: str) -> str:
    if message := _MESSAGE.search(text):
        return f"{code}: {message[1].strip()}"[:300]
    if status:
        return f"HTTP {status} {code}".strip()
    # The query of a URL may contain a SAS token.
    return " ".join(_QUERY.sub("", text).split())[:300]


def _make_network_error(text: str, debug: str, context: str) -> TransientError:
    reasons = re.findall(
        r'(?:message|error): "([^"]+)"|\b(TimedOut|InvalidCertificate|InvalidMessage)\b', debug
    )
    reason = "".join(reasons[-1]) if reasons else "the connection was lost"
    reason = _NETWORK_REASONS.get(reason) or " ".join(reason.split())[:300]
    if re.search(r"\bConnect\b", debug):
        server = match[0] if (match := _SERVER.search(text)) else "the store"
        return UnreachableError(f"cannot reach {server} ({reason}): check the endpoint and the network")
    return TransientError(f"{context}: {reason}")

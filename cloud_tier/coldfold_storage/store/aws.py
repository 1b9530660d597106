"""Resolves the S3 endpoint, region and credentials as the AWS command line does."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlsplit

lazy import boto3
lazy from botocore import exceptions
lazy from obstore.store import S3Credential

from coldfold_common.errors import ColdfoldError, TransientError

CREDENTIALS_LIFETIME = timedelta(minutes=10)
"""boto3 renews credentials that expire sooner than this."""

type CredentialProvider = Callable[[], S3Credential]


class AwsSettings(NamedTuple):
    """The parameters of an S3 client."""

    endpoint: str | None
    """None for the region's default endpoint."""
    region: str
    credential_provider: CredentialProvider | None
    """None if the environment has static keys, which obstore reads itself."""

    @property
    def is_amazon(self) -> bool:
        host = urlsplit(self.endpoint or "").hostname or ""
        return not self.endpoint or host.endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))


def load_aws_settings() -> AwsSettings:
    """Read the AWS_* variables. Import boto3 (0.2 s) only if a profile or a role may add to them."""
    endpoint = os.getenv("AWS_ENDPOINT_URL_S3") or os.getenv("AWS_ENDPOINT_URL") or os.getenv("AWS_ENDPOINT")
    region = os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION")
    has_keys = os.getenv("AWS_ACCESS_KEY_ID") and os.getenv("AWS_SECRET_ACCESS_KEY")
    has_config = os.path.isfile(os.path.expanduser(os.getenv("AWS_CONFIG_FILE", "~/.aws/config")))
    if has_keys and ((endpoint and region) or not has_config):
        return AwsSettings(endpoint or None, region or "us-east-1", None)

    with _translate_errors():
        session = boto3.Session(region_name=region or None)
        credentials = session.get_credentials()
        if credentials is None:
            raise ColdfoldError(
                "found no AWS credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
        if not endpoint:
            profile_endpoint = session.client("s3").meta.endpoint_url
            endpoint = None if profile_endpoint == "https://s3.amazonaws.com" else profile_endpoint

    def fetch_credentials() -> S3Credential:
        with _translate_errors():
            keys = credentials.get_frozen_credentials()
        return {
            "access_key_id": keys.access_key,
            "secret_access_key": keys.secret_key,
            "token": keys.token,
            "expires_at": datetime.now(UTC) + CREDENTIALS_LIFETIME,
        }

    fetch_credentials()  # Fail here, not inside the first request.
    return AwsSettings(endpoint or None, session.region_name or "us-east-1", fetch_credentials)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
        error_type = TransientError if isinstance(error, exceptions.ConnectionError) else ColdfoldError
        raise error_type(f"cannot get AWS credentials: {' '.join(str(error).split())}") from error

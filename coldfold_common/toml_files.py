"""Loads user-written TOML files into typed structs."""

import tomllib
from pathlib import Path

import msgspec

from coldfold_common.errors import UsageError

MAX_DOCUMENT_BYTES = 1 << 20


def load_toml[Document](path: Path, document_type: type[Document]) -> Document:
    """Load `path` as `document_type`. Any failure is a UsageError that names the file."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_DOCUMENT_BYTES + 1)
        if len(content) > MAX_DOCUMENT_BYTES:
            raise UsageError(f"the file is larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
        fields = tomllib.loads(content.decode("utf-8-sig"))
        document = msgspec.convert(fields, document_type, strict=False)
        if not fields:
            raise UsageError("the file is empty")
        return document
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text: save it as UTF-8") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from error
    except (msgspec.ValidationError, UsageError) as error:
        raise UsageError(f"{path}: {error}".replace("`$.", "`")) from error

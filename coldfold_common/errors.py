"""Error types, classified by how the caller should react."""


class ColdfoldError(Exception):
    """An operation failed. The message is one line that names the cause and, if there is one, the remedy."""


class UsageError(ColdfoldError):
    """An option, a value or an input file is invalid."""


class WrongPassphraseError(ColdfoldError):
    """The passphrase opens none of the repository's key slots."""


class BusyError(ColdfoldError):
    """Another job owns the repository's lease, or took it over. Retrying later is safe."""


class LostFileError(ColdfoldError):
    """The requested file is one that its snapshot omits."""


class DamageError(ColdfoldError):
    """A stored object is missing or corrupt."""


class NotFoundError(DamageError):
    """The object `key` does not exist. This is damage unless the caller expects that it may be absent."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key

    def __str__(self) -> str:
        return f"{self.key} is missing from the repository"


class AlreadyExistsError(ColdfoldError):
    """A conditional write found different content. The argument is the object's key."""

    def __str__(self) -> str:
        return f"{self.args[0]} already exists with other content"


class TransientError(ColdfoldError):
    """Throttling, a timeout or a lost response. A write that raised it may still have been applied."""


def make_missing_extra_error(extra: str, purpose: str) -> ColdfoldError:
    """Return the error that gives the install command of the optional dependency group `extra`."""
    return ColdfoldError(
        f"{purpose} needs the '{extra}' extra: run pip install '.[{extra}]' in Coldfold's source directory"
    )

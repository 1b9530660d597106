"""Keeps the passphrase variables out of the environment of child processes."""

import os

PASSPHRASE_VARIABLES = ("COLDFOLD_PASSWORD", "COLDFOLD_NEW_PASSWORD")
_removed_variables: dict[str, str] = {}


def remove_passphrase_variables() -> None:
    """Move the passphrases from `os.environ` to this module. Call it before any child process starts.

    This covers the children that libraries start: Spark's JVM, and AWS and Kubernetes credential plugins.
    """
    for name in PASSPHRASE_VARIABLES:
        if name in os.environ:
            _removed_variables[name] = os.environ.pop(name)


def get_passphrase_variable(name: str) -> str | None:
    """Return the value of the variable `name`, also after `remove_passphrase_variables`."""
    return os.environ.get(name, _removed_variables.get(name))

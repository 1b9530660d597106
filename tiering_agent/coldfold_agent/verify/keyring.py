"""Checks both copies of the keyring, and repairs one from the other. Neither needs a passphrase."""

from typing import NamedTuple

from coldfold_agent.keys.keyring import Keyring, get_keyring_copy_keys, list_generations, read_keyring
from coldfold_common.errors import DamageError, NotFoundError
from coldfold_storage import layout
from coldfold_storage.repository import Repository
from coldfold_storage.store.base import AccessDeniedError


class KeyringCopies(NamedTuple):
    """The newest keyring, and the error of each damaged copy by object key."""

    keyring: Keyring | None
    """None if both copies are damaged, or if these credentials may read neither."""
    problems: dict[str, str]

    @property
    def is_repairable(self) -> bool:
        return bool(self.keyring and self.problems)


def check_keyring(repository: Repository) -> KeyringCopies:
    """Read both copies of the newest generation. A copy that is still being written is not damage."""
    try:
        keyring, problems = read_keyring(repository)[0], {}
    except DamageError as error:
        return KeyringCopies(None, {layout.KEYS: str(error)})
    except AccessDeniedError:
        return KeyringCopies(None, {})
    # While an older generation exists, a change of keys is still writing this one.
    is_complete = list(list_generations(repository)) == [keyring.generation]
    for key in get_keyring_copy_keys(repository, keyring.generation):
        try:
            Keyring.read(repository.store, key)
        except NotFoundError as error:
            if is_complete and max(list_generations(repository), default=0) == keyring.generation:
                problems[key] = str(error)
        except DamageError as error:
            problems[key] = str(error)
    return KeyringCopies(keyring, problems)


def repair_keyring(repository: Repository, copies: KeyringCopies) -> None:
    """Rewrite the damaged copies from the intact one."""
    store, (keyring, problems) = repository.store, copies
    if keyring is None:
        return
    for key in problems:
        store.delete([key])
        keyring.write(store, key)
        # It would admit a passphrase that was removed meanwhile.
        if max(list_generations(repository)) != keyring.generation:
            store.delete([key])

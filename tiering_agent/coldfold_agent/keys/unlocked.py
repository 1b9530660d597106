"""Holds the repository's decrypted keys in memory, and reloads them after a rotation."""

import threading

from coldfold_agent.keys.keyring import read_keyring
from coldfold_agent.keys.wrapping import Epoch, derive_identity, unwrap_secrets
from coldfold_agent.sealing import compute_fingerprint
from coldfold_common.errors import DamageError
from coldfold_storage.repository import Repository
from coldfold_storage.runtime import MINUTE
from coldfold_storage.store.base import Bytes

_RELOAD_SECONDS = 10 * MINUTE


class UnlockedKeys:
    """The keys that `passphrase` opens. Thread-safe. Raises WrongPassphraseError or DamageError."""

    def __init__(self, repository: Repository, passphrase: str) -> None:
        self.repository = repository
        self.keyring, self.problems = read_keyring(repository)
        self.identity = derive_identity(passphrase, self.keyring.kdf, self.keyring.salt)
        self.secrets = unwrap_secrets(repository, self.keyring, self.identity)
        self.max_block_bytes = repository.config.chunking.max_bytes
        self._read_at = repository.runtime.now()
        self._lock = threading.Lock()
        self._absent_epochs: set[int] = set()

    @property
    def newest_epoch(self) -> int:
        return len(self.secrets.epochs) - 1

    def get_sealing_epoch(self) -> int:
        """Return the newest epoch. Periodic reloading makes a long run stop using rotated keys."""
        if self.repository.runtime.now() - self._read_at > _RELOAD_SECONDS:
            self.reload()
        return self.newest_epoch

    def compute_fingerprint(self, block: Bytes) -> bytes:
        return compute_fingerprint(block, self.secrets.fingerprint)

    def get_epoch(self, epoch: int) -> Epoch:
        """Return the keys of `epoch`. An unknown epoch causes one reload, since it may be new."""
        if epoch > self.newest_epoch and epoch not in self._absent_epochs:
            self.reload()
        if epoch > self.newest_epoch:
            self._absent_epochs.add(epoch)
            raise DamageError(f"it names key epoch {epoch}, but the newest is {self.newest_epoch}")
        return self.secrets.epochs[epoch]

    def get_data_key(self, epoch: int) -> bytes:
        return self.get_epoch(epoch).data

    def reload(self) -> None:
        """Read the keyring again, never going back to an older generation."""
        keyring, problems = read_keyring(self.repository)
        secrets = unwrap_secrets(self.repository, keyring, self.identity)
        with self._lock:
            self._read_at = self.repository.runtime.now()
            if keyring.generation >= self.keyring.generation:
                self.keyring, self.problems, self.secrets = keyring, problems, secrets
                self._absent_epochs.clear()

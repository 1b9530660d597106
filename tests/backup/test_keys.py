import dataclasses

import pytest
from msgspec.structs import replace

from coldfold_agent.blocks import open_block, seal_blocks
from coldfold_agent.keys.keyring import KdfParameters, write_keyring
from coldfold_agent.keys.passphrases import (
    add_passphrase,
    create_keys,
    list_passphrases,
    remove_passphrase,
    rotate_keys,
)
from coldfold_agent.keys.unlocked import UnlockedKeys
from coldfold_agent.keys.wrapping import Epoch, wrap_secrets
from coldfold_agent.sealing import parse_epoch
from coldfold_common.errors import BusyError, ColdfoldError, DamageError, UsageError, WrongPassphraseError


def seal_test_block(keys, block=b"content"):
    return keys.compute_fingerprint(block), seal_blocks(keys, [keys.compute_fingerprint(block)], [block])[0]


def flip_bit(store, key, offset=40):
    data = bytearray(store.objects[key].data)
    data[offset] ^= 1
    store.objects[key] = store.objects[key]._replace(data=bytes(data))


def test_a_wrong_or_empty_passphrase_is_refused(keys):
    with pytest.raises(WrongPassphraseError):
        UnlockedKeys(keys.repository, "First")
    with pytest.raises(UsageError, match="empty"):
        add_passphrase(keys, " ")


def test_a_passphrase_is_unicode_normalized(keys):
    add_passphrase(keys, "caf\u00e9 passphrase")
    assert UnlockedKeys(keys.repository, "cafe\u0301 passphrase").secrets == keys.secrets


def test_one_passphrase_rotates_for_all_and_a_running_agent_follows(keys):
    add_passphrase(keys, "second passphrase", "nas")
    running = UnlockedKeys(keys.repository, "second passphrase")
    before = seal_test_block(keys)
    assert rotate_keys(keys) == 1
    assert open_block(running, *seal_test_block(keys)) == open_block(running, *before) == b"content"
    assert [(h.label, in_use) for h, in_use in list_passphrases(running)] == [("init", False), ("nas", True)]


def test_a_removed_passphrase_reads_nothing_later_even_with_the_keys_it_had(keys, store):
    key_slot = add_passphrase(keys, "second passphrase")
    removed = UnlockedKeys(keys.repository, "second passphrase")
    remove_passphrase(keys, key_slot.id)
    assert keys.secrets.epochs[-1] not in removed.secrets.epochs
    with pytest.raises(WrongPassphraseError):
        open_block(removed, *seal_test_block(keys))
    assert not any(key_slot.wrapped in stored.data for stored in store.objects.values())


def test_a_long_run_switches_to_a_new_epoch(keys):
    rotate_keys(UnlockedKeys(keys.repository, "first"))
    keys.repository.runtime.sleep(601)
    assert parse_epoch(seal_test_block(keys)[1]) == 1


def test_the_last_and_the_current_passphrase_cannot_be_removed(keys):
    own_keys = keys.keyring.key_slots[0].id
    with pytest.raises(ColdfoldError, match="last passphrase"):
        remove_passphrase(keys, own_keys)
    add_passphrase(keys, "second passphrase")
    with pytest.raises(ColdfoldError, match="passphrase that opened the repository"):
        remove_passphrase(keys, own_keys)
    with pytest.raises(UsageError, match="already"):
        add_passphrase(keys, "second passphrase")


@pytest.mark.parametrize("concurrent_keys", [1, 2])
def test_a_stalled_change_loses_to_later_ones(keys, concurrent_keys):
    old = keys.keyring
    stalled = wrap_secrets(keys.repository, 1, old.kdf, old.salt, old.key_slots, keys.secrets)
    for _ in range(concurrent_keys):
        rotate_keys(keys)
    with pytest.raises(BusyError):
        write_keyring(keys.repository, stalled)
    assert UnlockedKeys(keys.repository, "first").newest_epoch == concurrent_keys


@pytest.mark.parametrize("writes", range(3))
def test_an_interrupted_rotation_loses_nothing(keys, store, monkeypatch, writes):
    before, allowed = seal_test_block(keys), iter(range(writes))

    def wrap_with_crash(write):
        return lambda *arguments: write(*arguments) if next(allowed, None) is not None else 1 / 0

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(store, "create", wrap_with_crash(store.create))
        patch.setattr(store, "delete", wrap_with_crash(store.delete))
        rotate_keys(keys)
    again = UnlockedKeys(keys.repository, "first")
    rotate_keys(again)
    assert open_block(again, *before) == b"content"
    assert len(store.objects) == 2


def test_damage_is_not_reported_as_a_wrong_passphrase(keys, store):
    first, second = store.objects
    flip_bit(store, first)
    assert "damaged" in UnlockedKeys(keys.repository, "first").problems[0]
    flip_bit(store, second)
    with pytest.raises(DamageError, match="damaged"):
        UnlockedKeys(keys.repository, "first")
    store.objects.clear()
    with pytest.raises(DamageError, match="missing"):
        UnlockedKeys(keys.repository, "first")


def test_keys_planted_without_a_passphrase_are_refused(keys):
    old = keys.keyring
    planted = keys.secrets._replace(authentication=bytes(32), epochs=(Epoch(bytes(32), bytes(32)),))
    write_keyring(
        keys.repository, wrap_secrets(keys.repository, 1, old.kdf, old.salt, old.key_slots, planted)
    )
    with pytest.raises(DamageError, match="without a passphrase"):
        UnlockedKeys(keys.repository, "first")


def test_out_of_range_kdf_parameters_are_rejected(keys):
    write_keyring(keys.repository, replace(keys.keyring, generation=1, kdf=KdfParameters(1 << 30)))
    with pytest.raises(DamageError):
        UnlockedKeys(keys.repository, "first")


def test_the_keys_of_an_interrupted_init_are_ignored(keys):
    other = dataclasses.replace(keys.repository, config=replace(keys.repository.config, id="two"))
    create_keys(other, "other", KdfParameters(32, 1, 1))
    assert UnlockedKeys(keys.repository, "first").secrets == keys.secrets
    with pytest.raises(WrongPassphraseError):
        UnlockedKeys(keys.repository, "other")

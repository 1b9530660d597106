"""Assigns `Agent.id`.

The id is derived from the host, so it survives the loss of the state directory. It is also recorded there,
so it survives the replacement of a network adapter. A record that was copied to other hardware is ignored.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Annotated

import msgspec

from coldfold_agent.agent import Agent
from coldfold_agent.host import HostIdentifiers
from coldfold_agent.state_directory import get_repository_directory
from coldfold_common.errors import UsageError

_ID_PATTERN = r"[a-z0-9][a-z0-9._-]{0,63}"
_ID_BYTES = 6


class _IdentityRecord(msgspec.Struct):
    agent_id: Annotated[str, msgspec.Meta(pattern=rf"\A{_ID_PATTERN}\Z")]
    host: HostIdentifiers = msgspec.field(name="machine")


@contextmanager
def identify_agent(agent: Agent, host: HostIdentifiers) -> Iterator[Agent]:
    """Yield `agent` with its id. A command that creates no state directory leaves no record."""
    if override := os.environ.get("COLDFOLD_AGENT_ID"):
        if not re.fullmatch(_ID_PATTERN, override):
            raise UsageError(
                f"COLDFOLD_AGENT_ID is {override!r}: expected 1 to 64 lowercase letters, digits, "
                "'.', '_' or '-', starting with a letter or digit"
            )
        yield replace(agent, id=override)
        return
    path = get_repository_directory(agent) / ".agent.json"
    previous = None
    with suppress(OSError, ValueError):
        previous = msgspec.json.decode(path.read_bytes(), type=_IdentityRecord)
    record = _update_record(agent, host, previous)
    try:
        yield replace(agent, id=record.agent_id)
    finally:
        if record != previous:
            with suppress(OSError):
                temporary_path = path.with_suffix(f".{os.getpid()}")
                temporary_path.write_bytes(msgspec.json.encode(record))
                temporary_path.replace(path)


def _update_record(agent: Agent, host: HostIdentifiers, previous: _IdentityRecord | None) -> _IdentityRecord:
    if previous and host.is_same_hardware(previous.host):
        # A sandbox may hide identifiers that are needed later to detect a clone.
        merged = HostIdentifiers(
            host.installation_id or previous.host.installation_id,
            host.board_id or previous.host.board_id,
            host.mac_addresses or previous.host.mac_addresses,
        )
        return _IdentityRecord(previous.agent_id, merged)
    # Every user can read the MAC address, so all users of a host derive the same id from it.
    hardware_id = host.mac_addresses[0] if host.mac_addresses else host.board_id
    agent_id = _hash_identifiers(agent, host.installation_id, hardware_id)
    if previous and agent_id == previous.agent_id:
        agent_id = _hash_identifiers(agent, host.installation_id, hardware_id, host.board_id)
    return _IdentityRecord(agent_id, host)


def _hash_identifiers(agent: Agent, *identifiers: str) -> str:
    return agent.keys.compute_fingerprint("\0".join(["agent id", *identifiers]).encode())[:_ID_BYTES].hex()

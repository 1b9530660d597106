"""The `coldfold key` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from coldfold.cli.options import Json, Location, PasswordFile
from coldfold.cli.output import (
    format_table,
    format_timestamp,
    print_result,
)
lazy from coldfold.cli.unlock import open_agent, read_passphrase
lazy from coldfold_agent.keys.keyring import KeySlot
lazy from coldfold_agent.keys.passphrases import (
    add_passphrase,
    list_passphrases,
    remove_passphrase,
    rotate_keys,
)

command = Typer(
    no_args_is_help=True,
    help="Add, list and remove passphrases, and rotate the keys.\n\nExample: coldfold key add --label nas-7",
)
# Keys belong to no system, so the host name need not be a valid system name.
_ANY_SYSTEM = "any"


@command.command("list")
def list_keys(location: Location, password_file: PasswordFile = None, as_json: Json = False) -> None:
    """List the passphrases that open the repository.

    Example: coldfold key list
    """
    with open_agent(location, _ANY_SYSTEM, password_file) as agent:
        slots = list_passphrases(agent.keys)
    document = [_build_slot_json(slot) | {"current": current} for slot, current in slots]
    rows = ((slot.id, format_timestamp(slot.created), slot.label, "yes" * current) for slot, current in slots)
    print_result(document, format_table(("ID", "CREATED", "LABEL", "IN USE"), rows), as_json=as_json)


@command.command("add")
def add_key(
    location: Location,
    label: Annotated[str, Option(metavar="TEXT", help="Names its owner. Stored unencrypted.")] = "",
    new_password_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="The new passphrase. Default: COLDFOLD_NEW_PASSWORD, or a prompt."),
    ] = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Add a passphrase that opens the repository.

    Example: coldfold key add --label nas-7 --new-password-file nas-7.txt
    """
    with open_agent(location, _ANY_SYSTEM, password_file) as agent:
        passphrase = read_passphrase(new_password_file, "COLDFOLD_NEW_PASSWORD", new=True)
        slot = add_passphrase(agent.keys, passphrase, label)
    print_result(_build_slot_json(slot), f"added passphrase {slot.id}", as_json=as_json)


@command.command("remove")
def remove_key(
    key_id: Annotated[str, Argument(metavar="ID", help="An id or prefix from `coldfold key list`.")],
    location: Location,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Remove a passphrase, and rotate the keys. Unlock with a different passphrase.

    Example: coldfold key remove 5d41
    """
    with open_agent(location, _ANY_SYSTEM, password_file) as agent:
        slot = remove_passphrase(agent.keys, key_id)
    epoch = agent.keys.newest_epoch
    text = f"removed passphrase {slot.id}; {_describe_rotation(epoch)}"
    print_result(_build_slot_json(slot) | {"epoch": epoch}, text, as_json=as_json)


@command.command("rotate")
def rotate_epoch(location: Location, password_file: PasswordFile = None, as_json: Json = False) -> None:
    """Encrypt new blocks and listings under new keys. Every passphrase stays valid.

    Example: coldfold key rotate
    """
    with open_agent(location, _ANY_SYSTEM, password_file) as agent:
        epoch = rotate_keys(agent.keys)
    print_result({"epoch": epoch}, _describe_rotation(epoch), as_json=as_json)


def _build_slot_json(slot: KeySlot) -> dict[str, object]:
    return {"id": slot.id, "label": slot.label, "created": format_timestamp(slot.created)}


def _describe_rotation(epoch: int) -> str:
    return f"new data uses the keys of epoch {epoch}; existing data keeps its keys"

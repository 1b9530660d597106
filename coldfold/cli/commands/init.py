"""The `coldfold init` command."""

from typing import Annotated

from typer import Option

from coldfold.cli.options import Json, Location, PasswordFile, Prices
from coldfold.cli.output import print_result
lazy from coldfold.cli.unlock import read_passphrase
lazy from coldfold.workflows.init import init_repository, make_config
lazy from coldfold_common.units import parse_duration, parse_size
lazy from coldfold_placement.policy import make_policy
lazy from coldfold_storage.config import ChunkSizes
lazy from coldfold_storage.repository import open_repository
lazy from coldfold_storage.runtime import DAY, Runtime
lazy from coldfold_storage.store.filesystem import make_root_private
lazy from coldfold_storage.store.locations import get_provider, parse_location
lazy from coldfold_storage.timeouts import Timeouts


def handle_init(
    location: Location,
    password_file: PasswordFile = None,
    provider: Annotated[
        str | None, Option(metavar="aws|gcp|azure", help="Price list. Default: from the location.")
    ] = None,
    prices: Prices = None,
    classes: Annotated[str | None, Option(metavar="A,B", help="The storage classes to use.")] = None,
    container_size: Annotated[str, Option(metavar="SIZE", help="Stored size of a container.")] = "16MiB",
    gc_period: Annotated[str, Option(metavar="TIME", help="How often `gc` will run.")] = "7d",
    gc_strategy: Annotated[str, Option(metavar="expiry|payback|empty", help="GC rewrite rule.")] = "expiry",
    min_block: Annotated[str, Option(metavar="SIZE", help="Minimum block size.")] = "24KiB",
    average_block: Annotated[str, Option(metavar="SIZE", help="Target block size.")] = "32KiB",
    max_block: Annotated[str, Option(metavar="SIZE", help="Maximum block size, up to 8MiB.")] = "128KiB",
    deadline: Annotated[
        str, Option(metavar="TIME", help="The longest a snapshot waits for another system's upload.")
    ] = "1d",
    silence: Annotated[
        str, Option(metavar="TIME", help="Fail a snapshot whose agent uploads nothing for this long.")
    ] = "14d",
    as_json: Json = False,
) -> None:
    """Create a repository. Its settings cannot be changed later.

    \b
    Examples:
      coldfold init -r /mnt/backups
      coldfold init -r s3://acme-backups/fleet --classes STANDARD,GLACIER_IR
    """
    policy = make_policy(
        provider or (None if prices else get_provider(location)),
        prices,
        classes,
        parse_size(container_size),
        parse_duration(gc_period) / DAY,
        gc_strategy,
    )
    chunking = ChunkSizes(parse_size(min_block), parse_size(average_block), parse_size(max_block))
    timeouts = Timeouts(deadline_seconds=parse_duration(deadline), inactivity_seconds=parse_duration(silence))
    config = make_config(Runtime(), policy, chunking, timeouts)
    init_repository(open_repository(location, config=config), read_passphrase(password_file, new=True))
    if isinstance(directory := parse_location(location), str):
        make_root_private(directory)
    suffix = "" if policy.is_self_hosted else f" for {', '.join(policy.class_names)}"
    lines = [
        f"Created a repository at {location}{suffix}",
        "Keep the passphrase somewhere else too: without it nothing can be restored.",
    ]
    document = {"id": config.id, "location": location, "classes": policy.class_names}
    print_result(document, lines, as_json=as_json)

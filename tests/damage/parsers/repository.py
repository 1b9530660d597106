"""Parsers of what a repository holds.

Stored objects get a correct checksum, or are sealed with the key, as a faulty writer's would be. What agents
write goes on through the jobs, and what agents read goes on through a restore.
"""

import functools
import re
import struct
from contextlib import ExitStack, suppress
from typing import Any

import msgspec
import zstandard
from msgspec.structs import replace

from coldfold.workflows.jobs import read_newest_reports
from coldfold.workflows.metrics import collect_report_metrics, format_metrics
from coldfold_agent import state_directory
from coldfold_agent.blocks import open_block
from coldfold_agent.keys.keyring import Keyring
from coldfold_agent.keys.wrapping import unwrap_secrets
from coldfold_agent.listing.pages import INDEX_SIZE, Page, make_index_context, make_page_context
from coldfold_agent.listing.reader import Listing
from coldfold_agent.restore.request import RestoreRequest
from coldfold_agent.restore.restore import restore_snapshot
from coldfold_agent.sealing import seal
from coldfold_agent.submit.cache import FileCache
from coldfold_agent.verify.snapshots import iter_affected_paths, verify_listing
from coldfold_common.errors import ColdfoldError
from coldfold_placement.policy import make_policy
from coldfold_storage import layout
from coldfold_storage.agent_reports import AgentReport
from coldfold_storage.catalogue import Catalogue, CatalogueRoot
from coldfold_storage.commits import Commit
from coldfold_storage.config import Config, decode_config, encode_config
from coldfold_storage.containers import read_embedded_slot_table
from coldfold_storage.envelope import compute_checksum
from coldfold_storage.intervals import Intervals
from coldfold_storage.plans import Receipt, UploadPlan
from coldfold_storage.recipes import UnprocessedRecipe
from coldfold_storage.snapshots import Manifest
from coldfold_storage.state import DeletionList, RepositoryState
from coldfold_storage.tables.containers import read_containers
from coldfold_storage.tables.index import read_index_run
from tests.damage.fleets import build_fleet_with_every_kind, get_key_kind
from tests.damage.parsers.base import Parser, write

NONCE = bytes(12)


def wrap_in_envelope(key, body):
    checked = struct.pack("<H", 1) + body
    return b"CFLD" + struct.pack("<Q", compute_checksum(checked, compute_checksum(key.encode()))) + checked


def unwrap_envelope(data):
    body = bytes(data[14:])
    return zstandard.decompress(body) if body.startswith(zstandard.FRAME_HEADER) else body


def make_stored_parsers(directory):
    """Return the parsers of the objects that only jobs and `init` write."""
    fleet = build_fleet_with_every_kind(directory)
    keys = fleet.add_system("nas").agent.keys

    def make_parser(kind, struct_type, use=lambda _: None):
        def run(body):
            use(
                struct_type.decode(
                    "name",
                    wrap_in_envelope("name", zstandard.compress(body) if struct_type.compressed else body),
                )
            )

        return Parser(
            run,
            [
                unwrap_envelope(fleet.store.get(key))
                for key in fleet.list_keys("")
                if get_key_kind(key) == kind
            ][-3:],
        )

    def config(body):
        with suppress(ValueError, RecursionError):
            text = f"{compute_checksum(msgspec.json.format(body, indent=-1)):016x}".encode()
            body = b'{"format": 1, "checksum": "%s", "config": %s}' % (text, body)
        decode_config(body)

    def make_object_parser(key, use):
        def run(data):
            fleet.overwrite(key, data)
            use()

        return Parser(run, [fleet.store.get(key)])

    container = fleet.list_keys("data/web/")[0]
    return {
        "config": Parser(config, [msgspec.json.encode(fleet.repository.config)]),
        "commit": make_parser("commits/N/N/N", Commit),
        "root": make_parser("runs/N/root-N", CatalogueRoot),
        "catalogue": make_parser("runs/N/catalogue-N", Catalogue),
        "ledger": make_parser(
            "runs/N/ledger-N", RepositoryState, lambda state: list(state.iter_referenced_keys())
        ),
        "agent report": make_parser("agents/SYSTEM/N/N", AgentReport),
        "deletion list": make_parser("runs/N/condemned-N", DeletionList),
        "upload plan": make_parser("runs/N/plan-N", UploadPlan, lambda plan: list(plan.iter_containers())),
        "keyring": make_parser(
            "keys/N/N", Keyring, lambda ring: unwrap_secrets(fleet.repository, ring, keys.identity)
        ),
        "envelope": Parser(
            functools.partial(RepositoryState.decode, "name"), [bytes(RepositoryState().encode("name"))]
        ),
        "zstd frame": Parser(
            lambda frame: RepositoryState.decode("name", wrap_in_envelope("name", frame)),
            [bytes(fleet.read_state().encode("")[14:])],
        ),
        "container head": make_object_parser(
            container,
            lambda: read_embedded_slot_table(fleet.store, "web", layout.parse_container_id(container)),
        ),
        "report": make_object_parser(
            fleet.list_keys(layout.REPORTS)[0],
            lambda: format_metrics(collect_report_metrics(read_newest_reports(fleet.repository))),
        ),
    }


def make_table_parsers(directory):
    """Return the parsers of the tables' files, and of the prices and rules in the config."""
    fleet = build_fleet_with_every_kind(directory)
    state = fleet.read_state()

    def make_parser(file, read):
        def run(data):
            fleet.overwrite(file.key, data)
            columns = read(replace(file, size_bytes=len(data), checksum=compute_checksum(data)))
            assert {len(column) for column in columns} == {file.row_count}

        return Parser(run, [fleet.store.get(file.key)])

    def policy(body):
        try:
            document = encode_config(Config("id", msgspec.msgpack.decode(body, type=dict[str, Any])))
        except ValueError, TypeError, RecursionError:
            return
        decoded = decode_config(document).policy
        assert decoded.class_names and decoded.metadata_policy.class_names

    return {
        "index run": make_parser(state.index.files[0], lambda file: read_index_run(fleet.store, file)),
        "containers": make_parser(
            state.containers_table.files[0], lambda file: read_containers(fleet.repository, [file])
        ),
        "policy": Parser(policy, [msgspec.msgpack.encode(make_policy(name)) for name in (None, "aws")]),
    }


def make_inbox_parsers(directory):
    """Whatever one agent writes, the jobs must go on for the others."""
    template = build_fleet_with_every_kind(directory)

    def make_parser(key, struct_type):
        tried = set()

        def run(body):
            # The jobs take a hundred times as long as decoding, and see only its result.
            data = wrap_in_envelope(key, body)
            try:
                result = msgspec.msgpack.encode(struct_type.decode(key, data))
            except ColdfoldError as error:
                result = re.sub(r"[0-9]+|'.*'|\\x..", "", str(error))
            if result in tried:
                return
            fleet = template.copy()
            fleet.overwrite(key, data)
            try:
                fleet.dedup()
                fleet.gc()
                fleet.list_snapshots()
            except ColdfoldError as error:
                raise AssertionError(f"one agent has stopped the job: {error}") from error
            tried.add(result)

        return Parser(run, [unwrap_envelope(template.store.get(key))])

    return {
        "manifest": make_parser(template.list_keys(layout.SUBMITS)[0], Manifest),
        "unprocessed recipe": make_parser(template.list_keys("recipes/lab/")[0], UnprocessedRecipe),
        "receipt": make_parser(template.list_keys(layout.RECEIPTS)[0], Receipt),
    }


def make_agent_parsers(directory):
    fleet = build_fleet_with_every_kind(directory)
    agent, snapshot = fleet.add_system("web").agent, fleet.list_snapshots("web")[0]
    keys, names, stored = agent.keys, ("web", snapshot.id), dict(fleet.store.objects)
    listing = Listing(keys, snapshot.manifest)

    def read_back(snapshot):
        with suppress(ColdfoldError):
            verify_listing(keys, snapshot)
        list(iter_affected_paths(keys, snapshot, Intervals.from_points([0]), every_page=True))
        restore_snapshot(agent, snapshot, RestoreRequest(directory / "unwritten", dry_run=True))

    def make_parser(key):
        def run(body):
            fleet.store.objects.update(stored)
            fleet.overwrite(key, wrap_in_envelope(key, zstandard.compress(body) if "recipe" in key else body))
            read_back(snapshot)

        return Parser(run, [unwrap_envelope(fleet.store.get(key))])

    def seal_data(subject, data):
        return seal(keys.get_epoch(0).listing, 0, subject, NONCE, data, data)

    def parse_listing(data):
        fleet.store.objects.update(stored)
        fleet.overwrite(layout.make_listing_part_key(*names, 0), data)
        read_back(replace(snapshot, manifest=replace(snapshot.manifest, listing_bytes=(len(data),))))

    def parse_pages(page, index=None):
        page = seal_data(make_page_context(*names, 0, 0), page)
        index = index or msgspec.msgpack.encode(replace(listing.index, pages=[Page(0, 0, len(page))]))
        index = seal_data(make_index_context(*names), index)
        parse_listing(page + index + INDEX_SIZE.pack(len(index)))

    def block(frame):
        # A longer placeholder for the content makes `seal` store the frame as it is.
        open_block(keys, bytes(32), seal(keys.get_epoch(0).data, 0, bytes(32), NONCE, frame + b"0", frame))

    def cache(data):
        with ExitStack() as closing:
            list(FileCache(write(directory / "cache", data), closing).iter_rows())

    page = msgspec.msgpack.encode(list(listing.iter_entries()))
    index = replace(listing.index, pages=[Page(0, 0, len(seal_data(b"", page)))])
    return {
        "processed recipe": make_parser(snapshot.parts[0].key),
        "slot table": make_parser(
            layout.make_slot_table_key(layout.parse_container_id(fleet.list_keys("data/web/")[0]))
        ),
        "listing": Parser(parse_listing, [fleet.store.get(layout.make_listing_part_key(*names, 0))]),
        "listing page": Parser(parse_pages, [page]),
        "listing index": Parser(functools.partial(parse_pages, page), [msgspec.msgpack.encode(index)]),
        "sealed block": Parser(functools.partial(open_block, keys, bytes(32)), [seal_data(b"", b"text")]),
        "compressed block": Parser(block, [zstandard.compress(b"text " * 100)]),
        "cache": Parser(cache, [state_directory.list_snapshot_directories(agent)[0].cache.read_bytes()]),
    }

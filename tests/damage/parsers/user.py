"""Parsers of what users type, and of the files that they name."""

import pyarrow as pa

from coldfold.cli.unlock import read_passphrase
from coldfold.workflows.backup_sets import load_settings
from coldfold.workflows.status import OverdueRules
from coldfold_agent.selection import PathSelection
from coldfold_agent.submit.excludes import Excludes
from coldfold_common.units import parse_bandwidth, parse_date, parse_duration, parse_keep, parse_size
from coldfold_jobs.check.selection import DataSubset
from coldfold_placement.policy import make_policy
from coldfold_placement.retention import parse_calendar
from coldfold_simulator.scenario import EXAMPLES, load_scenario, parse_retention
from coldfold_simulator.traces.fsl import read_fsl
from coldfold_simulator.traces.sampling import TraceSampler
from coldfold_simulator.traces.tables import read_table
from coldfold_storage import layout
from coldfold_storage.store.locations import parse_location
from coldfold_storage.tables.delta import parse_log_version
from coldfold_storage.tables.parquet import encode_parquet
from tests.damage.parsers.base import ROOT, Parser, write
from tests.harness import PASSPHRASE
from tests.runtimes import NEW_YEAR_2027


def make_text_parsers(_):
    """Return the parsers of object keys and of arguments, which can contain any byte but zero."""

    def make_parser(parse, *seeds):
        return Parser(
            lambda data: parse(data.replace(b"\0", b"").decode(errors="surrogateescape")),
            list(map(str.encode, seeds)),
        )

    def name(key):
        for parse in (
            layout.parse_commit_number,
            layout.parse_run_number,
            layout.parse_submit_key,
            layout.parse_container_id,
            parse_log_version,
        ):
            parse(key)

    path = b"home/ann/notes.txt"
    return {
        "duration": make_parser(parse_duration, "1y6mo", "2.5 days"),
        "keep": make_parser(
            lambda text: parse_keep(text, NEW_YEAR_2027), "30d", "2031-12-31T10:00+02:00", "forever"
        ),
        "date": make_parser(parse_date, "31 Dec 2031", "2031/12/31", "2031-12-31 23:59:59Z"),
        "size": make_parser(parse_size, "16MiB", "2.5 TB"),
        "bandwidth": make_parser(parse_bandwidth, "10MiB/s"),
        "calendar": make_parser(parse_calendar, "daily=7,weekly=4;monthly = 12"),
        "retention": make_parser(parse_retention, "90d", "yearly=5"),
        "location": make_parser(parse_location, "s3://bucket/a/b", "file:///srv/a%20b", "~/backups"),
        "system": make_parser(layout.normalize_system_name, "NAS-1.example"),
        "share": make_parser(lambda text: DataSubset.parse(text, None, "week", NEW_YEAR_2027), "1/12"),
        "overdue rule": make_parser(lambda text: OverdueRules.parse([text]), "nas/db=36h"),
        "exclude": make_parser(
            lambda text: Excludes([text]).match(path, b"home", False), "/ann/**/*.[a-z]x?", "!~/a\\ "
        ),
        "include": make_parser(lambda text: PathSelection([text]).matches(path), "/home/**/[!a-c]*.txt"),
        "object name": make_parser(
            name,
            layout.make_commit_key(5),
            layout.make_container_key("nas", 77),
            layout.make_run_object_key(3, "root", "a"),
        ),
    }


def make_file_parsers(directory):
    def make_parser(name, parse, *seeds):
        return Parser(lambda data: parse(write(directory / name, data)), list(seeds))

    def table(path):
        return list(read_table(path, TraceSampler()))

    sets = b'[sets.home]\npaths = ["/home"]\nevery = "12h"\nat = "02:30"\nkeep = "30d"\nexclude = ["*.tmp"]\n'
    rows = {"source": ["nas"], "date": ["2027-01-02"], "fingerprint": [b"\xab\xcd"], "size": [4096]}
    return {
        "price list": make_parser(
            "prices.toml",
            lambda path: make_policy(prices_file=path).prices,
            (ROOT / "placement/coldfold_placement/price_lists/gcp.toml").read_bytes(),
        ),
        "scenario": make_parser(
            "scenario.toml", lambda path: load_scenario(str(path)), (EXAMPLES / "office.toml").read_bytes()
        ),
        "backup sets": make_parser("sets.toml", load_settings, sets),
        "exclude file": make_parser(
            "excludes", lambda path: Excludes([], [path]), b"# build\r\n*.o\r\n!keep/\r\n"
        ),
        "passphrase file": make_parser("passphrase", read_passphrase, PASSPHRASE.encode()),
        "CSV trace": make_parser(
            "trace.csv", table, b'source;date;fingerprint;size\nnas;2027-01-02;"abcd";4096\n'
        ),
        "Parquet trace": make_parser("trace.parquet", table, bytes(encode_parquet(pa.table(rows)))),
        "FSL trace": make_parser(
            "user0-2014-01-22.txt",
            lambda path: list(read_fsl([path], TraceSampler())),
            b"Chunk Hash\nab:cd:ef \t4096 \t25\n",
        ),
    }

"""Every parser, by group. A group is given a directory, and is fuzzed as one."""

from tests.damage.parsers.local import make_scratch_parsers, make_spool_parsers
from tests.damage.parsers.repository import (
    make_agent_parsers,
    make_inbox_parsers,
    make_stored_parsers,
    make_table_parsers,
)
from tests.damage.parsers.services import make_cloud_parsers, make_cluster_parsers
from tests.damage.parsers.user import make_file_parsers, make_text_parsers

GROUPS = {
    "stored": make_stored_parsers,
    "tables": make_table_parsers,
    "inbox": make_inbox_parsers,
    "agent": make_agent_parsers,
    "spool": make_spool_parsers,
    "scratch": make_scratch_parsers,
    "text": make_text_parsers,
    "files": make_file_parsers,
    "cluster": make_cluster_parsers,
    "cloud": make_cloud_parsers,
}

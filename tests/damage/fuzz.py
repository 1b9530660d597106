"""Coverage-guided fuzzing of one group of parsers. Further arguments go to libFuzzer.

pip install atheris
python -m tests.damage.fuzz stored -max_total_time=60
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(
    include=[
        "coldfold_storage",
        "coldfold",
        "coldfold_common",
        "coldfold_jobs",
        "coldfold_placement",
        "coldfold_simulator",
        "coldfold_agent",
    ]
):
    from tests.damage.parsers.base import is_accepted
    from tests.damage.parsers.groups import GROUPS


def main():
    program, group, *options = sys.argv
    with tempfile.TemporaryDirectory(prefix="coldfold-fuzz-") as directory:
        parsers, corpus = list(GROUPS[group](Path(directory)).values()), Path(directory, "corpus")
        corpus.mkdir()
        for parser_index, parser in enumerate(parsers):
            for seed_index, seed in enumerate(parser.seeds):
                (corpus / f"{parser_index}-{seed_index}").write_bytes(bytes([parser_index]) + seed)
        limits = ["-rss_limit_mb=1024", "-timeout=20", f"-artifact_prefix={tempfile.gettempdir()}/"]
        # The first byte picks the parser.
        atheris.Setup(
            [program, *limits, *options, str(corpus)],
            lambda data: data and is_accepted(parsers[data[0] % len(parsers)], data[1:]) and None,
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()

"""A parser as a function of bytes, with valid inputs to start from. It may raise only ColdfoldError."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from coldfold_common.errors import ColdfoldError

ROOT = Path(__file__).parents[3]


class Parser(NamedTuple):
    run: Callable[[bytes], object]
    seeds: list[bytes]


def write(path, data):
    path.write_bytes(data)
    return path


def is_accepted(parser, data):
    """Return True if the parser accepts `data`. Any error but ColdfoldError propagates."""
    logging.disable()
    try:
        parser.run(data)
    except ColdfoldError:
        return False
    finally:
        logging.disable(logging.NOTSET)
    return True

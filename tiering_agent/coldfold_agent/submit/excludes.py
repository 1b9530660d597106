"""Matches exclude patterns as in .gitignore, relative to each source, but a leading slash means absolute.

`./build` is what git writes as `/build`.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from coldfold_agent.globs import can_match_below, compile_union, translate_glob
from coldfold_common.errors import UsageError

_MAX_FILE_BYTES = 1 << 20
_PATH_FORMS = _NAME, _RELATIVE, _ABSOLUTE = range(3)


class _ExcludeRule(NamedTuple):
    pattern: str
    """As the user wrote it."""
    glob: str
    expression: re.Pattern[str]
    path_form: int


class Excludes:
    """The rules of `--exclude-file` and then `--exclude`. The last matching rule decides."""

    def __init__(self, patterns: Sequence[str] = (), files: Sequence[Path] = ()) -> None:
        lines = [line for file in files for line in _read_patterns(file)]
        lines += [("--exclude", pattern) for pattern in patterns]
        self._rules = [_parse_rule(origin, pattern) for origin, pattern in reversed(lines)]
        # Most paths match no rule, which one expression for each path form detects.
        groups = ([r.expression.pattern for r in self._rules if r.path_form == form] for form in _PATH_FORMS)
        self._prefilters = [compile_union(expressions) if expressions else None for expressions in groups]

    def __bool__(self) -> bool:
        return bool(self._rules)

    def find_unmatchable(self, sources: Sequence[bytes]) -> list[str]:
        """Return the absolute patterns that cannot match below any of `sources`."""
        return [
            rule.pattern
            for rule in reversed(self._rules)
            if rule.path_form == _ABSOLUTE and not any(can_match_below(rule.glob, root) for root in sources)
        ]

    def match(self, path: bytes, source: bytes, is_directory: bool) -> bool:
        """Return True if `path` is excluded. Its ancestors are not tested: the scan skips excluded ones."""
        relative_path = os.fsdecode(path[len(source) + 1 :])
        forms = (relative_path.rpartition("/")[2], relative_path, os.fsdecode(path[1:]))
        for prefilter, form in zip(self._prefilters, forms, strict=True):
            if prefilter and prefilter.fullmatch(form):
                break
        else:
            return False
        for pattern, _, expression, path_form in self._rules:
            if (is_directory or not pattern.endswith("/")) and expression.fullmatch(forms[path_form]):
                return not pattern.startswith("!")
        return False


def _read_patterns(path: Path) -> Iterator[tuple[str, str]]:
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the exclude file {path}: {error.strerror}") from error
    if len(text) > _MAX_FILE_BYTES:
        raise UsageError(f"the exclude file {path} is larger than the limit of 1 MiB")
    if "\0" in text:
        raise UsageError(f"the exclude file {path} is not UTF-8 text: save it as UTF-8")
    for line_number, line in enumerate(text.split("\n"), 1):
        pattern = line.lstrip() if line.endswith("\\ ") else line.strip()
        if pattern and not pattern.startswith("#"):
            yield f"{path}, line {line_number}:", pattern


def _parse_rule(origin: str, pattern: str) -> _ExcludeRule:
    glob = pattern.removeprefix("!")
    glob = (os.path.expanduser(glob) if glob.startswith("~/") else glob).rstrip("/")
    path_form = _NAME if "/" not in glob else _ABSOLUTE if glob.startswith("/") else _RELATIVE
    glob = "/" + glob.removeprefix("./").lstrip("/")
    if (expression := translate_glob(glob)) is None:
        raise UsageError(f"{origin} {pattern!r} is not a valid pattern: check its brackets and backslashes")
    return _ExcludeRule(pattern, glob, compile_union([expression]), path_form)

"""Translates .gitignore globs to regular expressions, for backup excludes and restore patterns."""

import fnmatch
import os
import re
import warnings
from collections.abc import Iterable

lazy from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

from coldfold_common.errors import UsageError

_NAMED_CLASS = re.compile(r"\[:[a-z]+:\]")


def translate_glob(glob: str) -> str | None:
    """Return an expression for the relative paths that the absolute `glob` names, or None if it is invalid.

    The expression has no end anchor, so the caller decides whether descendants match too.
    """
    try:
        expression, _ = GitIgnoreBasicPattern.pattern_to_regex(glob + "/*" * glob.endswith("/**"))
        if not isinstance(expression, str) or glob == "/":
            return None
        expression = ".+" if expression == "." else expression.removesuffix("(?:/|$)").removesuffix("/?$")
        if named_class := _NAMED_CLASS.search(expression):
            raise UsageError(f"patterns cannot use {named_class[0]}: write a range, such as [0-9] or [a-z]")
        compile_union([expression])  # Rejects a descending range.
    except ValueError, re.error:
        return None
    return expression


def compile_union(expressions: Iterable[str], suffix: str = "") -> re.Pattern[str]:
    """Compile an expression that matches any of `expressions`, followed by `suffix`."""
    # Python warns that [[ and a doubled -, &, | or ~ may become set operators. In a glob they are literals.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return re.compile(f"(?:{'|'.join(expressions)}){suffix}", re.DOTALL)


def can_match_below(glob: str, directory: bytes) -> bool:
    """Return False if the absolute `glob` certainly matches no path below `directory`."""
    components = glob.split("/")[1:]
    names = [name for name in os.fsdecode(directory).split("/") if name]
    for component, name in zip(components, names, strict=False):
        if component == "**":
            return True
        # fnmatch reads escapes and bracket expressions differently from git.
        if not (fnmatch.fnmatchcase(name, component) or "\\" in component or "[" in component):
            return False
    return len(components) > len(names)

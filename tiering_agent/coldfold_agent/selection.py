"""Selects the entries and omissions of a listing with include and exclude patterns."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import chain, takewhile

from coldfold_agent.globs import can_match_below, compile_union, translate_glob
from coldfold_agent.listing.entries import Entry, Omission
from coldfold_common.errors import ColdfoldError, UsageError
lazy from coldfold_agent.listing.reader import Listing, OnDamage

_WILDCARD = re.compile(r"[*?\[\\]")

# An omission has no type, so these parts of its stored reason tell what it covers.
_UNLISTED_DIRECTORY = "what it holds"
_XATTRS_ONLY = "its extended attributes"
_DELETION = "it vanished during the backup"


def parse_listing_path(text: str) -> bytes:
    """Normalise a path that the user typed to its form in a listing, without the leading slash."""
    return os.fsencode(posixpath.normpath(f"/{text}").lstrip("/"))


class _PathPattern:
    """A glob as in .gitignore, anchored only by a leading slash. It also matches its own text literally."""

    def __init__(self, text: str) -> None:
        if not text:
            raise UsageError("a pattern is empty")
        self.text = text
        name = os.fsdecode(parse_listing_path(text))
        is_anchored = text.startswith("/") or not name
        self._glob = f"/{name}" if is_anchored else f"/**/{name}"
        expressions = [("" if is_anchored else "(?:.*/)?") + re.escape(name)]
        if _WILDCARD.search(name) and (expression := translate_glob(self._glob)):
            expressions.append(expression)
        self.match = compile_union(expressions, r"(?:/|\Z)" if name else "").match
        literal_names = takewhile(lambda component: not _WILDCARD.search(component), name.split("/"))
        self.literal_prefix = os.fsencode("/".join(literal_names)) if is_anchored else b""

    def may_match_below(self, path: bytes, is_directory: bool) -> bool:
        is_ancestor = self.literal_prefix.startswith(path + b"/")
        return is_ancestor or (is_directory and can_match_below(self._glob, path))


class PathSelection:
    """The paths that match an include pattern, if any, and no exclude pattern; and their descendants."""

    def __init__(self, include: Sequence[str] = (), exclude: Sequence[str] = ()) -> None:
        self._include = [_PathPattern(text) for text in include]
        self._exclude = [_PathPattern(text) for text in exclude]
        self._unmatched = list(self._include)

    def check_all_matched(self, subject: str) -> None:
        """Raise ColdfoldError if an include pattern has matched nothing in `subject`, as after a typo."""
        if self._unmatched:
            raise ColdfoldError(f"nothing in {subject} matches {self._unmatched[0].text!r}")

    def matches(self, path: bytes) -> bool:
        """Return True if `path` is selected, and count the include patterns that match it."""
        text = os.fsdecode(path)
        if self._include:
            for pattern in self._include:
                if pattern.match(text):
                    break
            else:
                return False
            if self._unmatched:
                self._unmatched = [pattern for pattern in self._unmatched if not pattern.match(text)]
        return not (self._exclude and any(pattern.match(text) for pattern in self._exclude))

    def iter_entries(
        self, listing: Listing, on_damage: OnDamage | None = None, *, with_ancestors: bool = False
    ) -> Iterator[Entry]:
        """Yield the selected entries, reading only the pages that may contain them."""
        page_indexes: set[int] = set()
        for path in {pattern.literal_prefix for pattern in self._include} or {b""}:
            page_indexes.update(listing.find_pages_for_path(path))
            while with_ancestors and (path := posixpath.dirname(path)):
                page_indexes.update(listing.find_pages_for_path(path)[:1])
        entries = chain.from_iterable(listing.read_pages(sorted(page_indexes), on_damage))
        if not (self._include or self._exclude):
            return entries
        if with_ancestors:
            return self._filter_with_ancestors(entries)
        return (entry for entry in entries if self.matches(entry.path))

    def iter_omissions(self, listing: Listing) -> Iterator[Omission]:
        """Yield the backup's omissions that are selected, or that may have contained a selected path."""
        for omission in listing.iter_omissions():
            path, reason = omission.path, omission.reason
            if not reason.endswith(_DELETION) and (self.matches(path) or self._may_match_below(path, reason)):
                yield Omission(path, f"omitted by the backup: {reason}")

    def _may_match_below(self, path: bytes, reason: str) -> bool:
        """Return True if an include pattern may match below the omitted `path`, and count it as matched."""
        text = os.fsdecode(path)
        if reason.startswith(_XATTRS_ONLY) or any(pattern.match(text) for pattern in self._exclude):
            return False
        is_directory = reason.startswith(_UNLISTED_DIRECTORY)
        patterns = [pattern for pattern in self._include if pattern.may_match_below(path, is_directory)]
        self._unmatched = [pattern for pattern in self._unmatched if pattern not in patterns]
        return bool(patterns)

    def _filter_with_ancestors(self, entries: Iterator[Entry]) -> Iterator[Entry]:
        pending: list[Entry] = []
        for entry in entries:
            is_selected = self.matches(entry.path)
            if is_selected or entry.is_directory:
                while pending and not entry.path.startswith(pending[-1].path + b"/"):
                    pending.pop()
                pending.append(entry)
                if is_selected:
                    yield from pending
                    pending.clear()

import pytest

from coldfold_agent.selection import PathSelection
from coldfold_agent.submit.excludes import Excludes
from coldfold_common.errors import UsageError

TREE = [
    "a.tmp",
    "keep.tmp",
    "cache/x",
    "dev/x",
    "src/cache",
    "src/b.tmp",
    "src/deep/c.o",
    "top",
    "src/top",
    "#a#",
    "new\n.o",
]


@pytest.mark.parametrize(
    ("patterns", "excluded"),
    [
        (["*.tmp", "!keep.tmp"], ["a.tmp", "src/b.tmp"]),
        (["cache/"], ["cache/x"]),
        (["cache", "!cache/x"], ["cache/x", "src/cache"]),
        (["/top"], []),
        (["./top"], ["top"]),
        (["SOURCE/src/top"], ["src/top"]),
        (["src/*.tmp"], ["src/b.tmp"]),
        (["**/deep/*"], ["src/deep/c.o"]),
        (["src/**", "!src/top"], ["src/cache", "src/b.tmp", "src/deep/c.o"]),
        (["src/**/"], ["src/deep/c.o"]),
        (["*", "!*/", "!*.o", "!*[px#e]"], []),
        (["*.o", "#*#"], ["src/deep/c.o", "new\n.o", "#a#"]),
        (["/dev", "tmp", "source", "/tmp"], []),
    ],
)
def test_patterns_follow_gitignore_or_match_an_absolute_path(agent_system, patterns, excluded):
    agent_system.write_files(dict.fromkeys(TREE, b""))
    snapshot = agent_system.backup(
        excludes=[pattern.replace("SOURCE", str(agent_system.source)) for pattern in patterns]
    )
    assert set(TREE) - set(agent_system.restore_and_read(snapshot)) == set(excluded)


def test_a_source_is_saved_even_below_an_excluded_directory(agent_system):
    agent_system.write_files({"cache/junk": b"", "cache/precious/file": b"", "cache/precious/a.tmp": b""})
    snapshot = agent_system.backup(
        agent_system.source, agent_system.source / "cache/precious", excludes=["cache", "*.tmp"]
    )
    assert list(agent_system.restore_and_read(snapshot)) == ["cache/precious/file"]


@pytest.mark.parametrize(
    "content",
    [
        b"*.tmp\ncache/",
        b"\xef\xbb\xbf*.tmp\r\ncache/\r\n",
        b"# Junk\r\r  *.tmp \t\rcache/\r",
        b"caf\xe9\n*.tmp\ncache/",
    ],
)
def test_an_exclude_file_is_independent_of_encoding_and_line_endings(agent_system, tmp_path, content):
    (tmp_path / "excludes").write_bytes(content)
    snapshot = agent_system.write_files(dict.fromkeys(TREE, b"")).backup(
        exclude_files=[tmp_path / "excludes"]
    )
    assert set(TREE) - set(agent_system.restore_and_read(snapshot)) == {
        "a.tmp",
        "keep.tmp",
        "src/b.tmp",
        "cache/x",
    }


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("*.tmp".encode("utf-16"), "UTF-8"),
        (b"ok\n[z-a]", "line 2"),
        (b"a\\", "line 1"),
        (b"a\n" * 600_000, "limit"),
    ],
    ids=["utf-16", "range", "backslash", "huge"],
)
def test_an_unusable_exclude_file_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "excludes").write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        Excludes(files=[tmp_path / "excludes"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("pattern", "name"), [("[a&&b]", b"&"), ("[[a]", b"["), ("[+--]", b",")])
def test_regex_set_operators_in_brackets_are_literal(pattern, name):
    assert Excludes([pattern]).match(b"/source/" + name, b"/source", False)
    assert PathSelection([pattern]).matches(name)


@pytest.mark.filterwarnings("error")
def test_brackets_that_cannot_be_matched_are_refused_in_one_line():
    with pytest.raises(UsageError, match="check its brackets"):
        Excludes(["[a--b]"])
    assert PathSelection(["[a--b]"]).matches(b"[a--b]")
    for parse in (Excludes, PathSelection):
        with pytest.raises(UsageError, match="write a range"):
            parse(["log[[:digit:]]"])

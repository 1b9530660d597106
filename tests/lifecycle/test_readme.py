"""The README's quick start runs, links resolve, and the state diagram matches the code."""

import re
import subprocess
import sys
from pathlib import Path

from coldfold_storage.lifecycle import TRANSITIONS
from tests.harness import make_environment, read_files

ROOT = Path(__file__).parents[2]


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_quick_start_restores_the_backed_up_file(tmp_path):
    (tmp_path / "Documents").mkdir()
    (tmp_path / "Documents/letter").write_text("Dear reader")
    script = re.search(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    environment = make_environment(env={"HOME": tmp_path})
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    result = subprocess.run(["bash", "-ec", script], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert list(read_files(tmp_path / "restored").values()) == [b"Dear reader"]


def test_relative_links_and_anchors_resolve():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in list_anchors(target), f"{page.name} links to {path}#{anchor}"


def test_readme_links_to_every_page():
    linked_names = set(re.findall(r"\]\(docs/([^)#]+)", (ROOT / "README.md").read_text()))
    assert linked_names == {page.name for page in ROOT.glob("docs/*.md")}


def test_state_diagram_matches_the_transition_table():
    diagram = re.search(r"```mermaid\n(.*?)```", (ROOT / "docs/lifecycle.md").read_text(), re.DOTALL)[1]
    expected_edges = [(state, target) for state, targets in TRANSITIONS.items() for target in targets]
    assert sorted(re.findall(r"(\S+) --> (\w+)", diagram)) == sorted([("[*]", "submitted"), *expected_edges])

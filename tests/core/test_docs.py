import re
import shlex

import pytest
from helpers import ROOT
from manual import PAGES, blocks

from nvfp4_plugins import cli

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)


@each_page
def test_commands_exist_and_parse(page):
    for line in "".join(blocks(page, "bash")).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "nvfp4":
            assert cli._parser().parse_args(arguments).run
        elif re.fullmatch(r"[\w/]+\.sh", program):
            assert (ROOT / program).stat().st_mode & 0o100, program


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name}" not in readme] == []
    index = (ROOT / "docs/README.md").read_text(encoding="utf-8")
    assert [page.name for page in PAGES[2:] if f"({page.name})" not in index] == ["README.md"]

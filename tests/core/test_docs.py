import ast
import re
import shlex

import pytest
from helpers import ROOT
from manual import PAGES, blocks

from nvfp4_plugins import cli, record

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


def source_texts():
    """The package's strings, without docstrings. In an f-string, `...` stands for each value but our method's name."""
    for path in (ROOT / "nvfp4_plugins").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        for node in nodes:
            if isinstance(node, ast.JoinedStr):
                parts = (part.value for part in node.values)
                values = {"record.METHOD": record.METHOD}
                yield "".join(x if isinstance(x, str) else values.get(ast.unparse(x), "...") for x in parts)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
                yield node.value


def test_troubleshooting_quotes_messages_that_the_source_has():
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    ours = re.sub(r"(?ms)^## The trainer or engine does not know.*?(?=^## )", "", page)
    quotes = [quote for cell in re.findall(r"(?m)^\| (.*?) \|", ours) for quote in re.findall("`(.*?)`", cell)]
    source = "\n".join(source_texts())
    # The source builds some messages from pieces, which it joins at a comma.
    pieces = {quote: [piece.strip() for piece in re.split(r"\.\.\.|,", quote)] for quote in quotes}
    assert len(quotes) > 80
    assert [quote for quote in quotes if not all(piece in source for piece in pieces[quote])] == []

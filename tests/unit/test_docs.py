"""The manual and the messages name only commands, flags and pages that exist, in the package's copy too."""

import re

from installer.tree import MANUAL
from kmsplugin.daemon.codes import Code
from tests.harness.processes import ROOT
from tests.unit.tool.test_help import check_flags

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def assert_shipped(path, anchor, source):
    shipped = path in PAGES or (path.exists() and path.relative_to(ROOT).parts[0] in MANUAL)
    assert shipped, f"{source} names {path}"
    if anchor:
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
        assert anchor in anchors, f"{source} names {path}#{anchor}"


def test_every_command_in_the_docs_parses():
    text = "".join(page.read_text() for page in PAGES)
    scripts = "".join(re.findall(r"```(?:sh|console)\n(.*?)```", text, re.S)).replace("\\\n", " ")
    lines = re.findall(r"^ *(?:\$ )?(kmsplugin [a-z][^|>\n]*)", scripts, re.M)
    lines += re.findall(r"`(kmsplugin [a-z][^|>`]* --[^|>`]*)", text)
    assert len(lines) > 40
    for line in lines:
        check_flags(line)


def test_every_link_leads_somewhere_and_the_readme_links_every_page():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            assert_shipped((page.parent / target).resolve() if target else page, anchor, page)
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").iterdir() if f"(docs/{page.name}" not in readme] == []


def test_every_page_that_a_message_or_an_example_names_exists():
    sources = [*(ROOT / "kmsplugin").rglob("*.py"), *(ROOT / "deploy").rglob("*.*"), *(ROOT / "systemd").iterdir()]
    pattern = r"\b((?:docs|deploy)/[\w/-]+\.\w+)(?:#([\w-]+))?"
    named = [(path, *found) for path in sources for found in re.findall(pattern, path.read_text())]
    assert len(named) > 40
    for source, target, anchor in named:
        assert_shipped(ROOT / target, anchor, source)


def test_the_manual_lists_every_code():
    table = (ROOT / "docs/commands.md").read_text().partition("### Codes")[2].partition("|")[2]
    assert set(re.findall("`([a-z_]+)`", table)) == set(Code) - {Code.NONE}

"""Links between the Markdown files, and the pages that code and messages name."""

import re
from collections import Counter
from pathlib import Path

import pytest

from tests.conftest import ROOT

FOLDERS = ("docs", "llmc", "python", "dev", "tests", ".ci", ".github")
SOURCE_SUFFIXES = {"", ".c", ".h", ".hip", ".cpp", ".py", ".sh", ".mk", ".toml", ".yml", ".md"}
CODE_BLOCK = re.compile(r"^ *```.*?^ *```$", re.M | re.S)
LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)|(?:src|href)=\"(?!\w+:)([^\"]+)\"")
# Not the end of a URL, or of another project's path.
NAMED_PAGE = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.md(?:#[\w-]+)?")


def sources(root):
    files = [*root.glob("*.md"), *root.glob("*.hip"), *root.glob("*.toml"), *root.glob("Makefile")]
    files += [path for folder in FOLDERS for path in (root / folder).rglob("*")]
    return sorted(path for path in files if path.suffix in SOURCE_SUFFIXES and path.is_file())


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them of headings."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", prose(page), re.M):
        words = re.sub(r"\]\([^)]*\)", "", heading).lower()
        anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links(page):
    """Each relative link, as it is written and with the file and the anchor that it names."""
    for match in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
        name, _, anchor = (match[1] or match[2]).partition("#")
        yield match[1] or match[2], (page.parent / name if name else page).resolve(), anchor


def resolves(path, anchor):
    return path.exists() and (not anchor or (path.suffix == ".md" and anchor in anchors(path)))


def broken_links(root):
    pages = [path for path in sources(root) if path.suffix == ".md"]
    return [
        f"{page.relative_to(root)}: {link}"
        for page in pages
        for link, path, anchor in links(page)
        if not resolves(path, anchor)
    ]


def missing_pages(root):
    missing = []
    for source in sources(root):
        if source.suffix != ".md" and source != Path(__file__).resolve():
            for named in NAMED_PAGE.findall(source.read_text("utf-8", "replace")):
                name, _, anchor = named.partition("#")
                if not resolves(root / name, anchor):
                    missing.append(f"{source.relative_to(root)}: {named}")
    return missing


def unlisted_pages(root):
    linked = {path for _, path, _ in links(root / "README.md")}
    return [str(page.relative_to(root)) for page in sorted(root.glob("docs/**/*.md")) if page not in linked]


def test_every_link_and_anchor_resolves():
    assert broken_links(ROOT) == []


def test_every_page_that_the_code_names_exists():
    assert missing_pages(ROOT) == []


def test_the_readme_links_every_page():
    assert unlisted_pages(ROOT) == []


@pytest.fixture
def faulty(tmp_path):
    files = {
        "README.md": "[a](docs/a.md#llmcs-x_y-2) [b](docs/gone.md) [c](https://example.org/no.md) `[d](e)`",
        "docs/a.md": "# llm.c's `x_y` 2\n## Use\n## Use\n```sh\n# Comment\n```\n[`a`](#use-1) [b](#comment)",
        "docs/guides/b.md": '[a](../a.md#use) [b](a.md) <img src="plot.png">',
        "llmc/a.c": "// docs/a.md#use, docs/a.md#abuse, docs/moved.md and https://example.org/docs/theirs.md",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    return tmp_path.resolve()


def test_planted_faults_are_found(faulty):
    assert broken_links(faulty) == [
        "README.md: docs/gone.md",
        "docs/a.md: #comment",
        "docs/guides/b.md: a.md",
        "docs/guides/b.md: plot.png",
    ]
    assert missing_pages(faulty) == ["llmc/a.c: docs/a.md#abuse", "llmc/a.c: docs/moved.md"]
    assert unlisted_pages(faulty) == ["docs/guides/b.md"]

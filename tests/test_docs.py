"""The documentation's code runs and prints the output shown, its links resolve, and its reference is complete."""

import re

import pytest
from support import TESTS_DIRECTORY, read_code_blocks

import jaxglm as jg

ROOT = TESTS_DIRECTORY.parent
PAGES = sorted(path.relative_to(ROOT).as_posix() for pattern in ("*.md", "docs/*.md") for path in ROOT.glob(pattern))
CODE_PAGES = [page for page in PAGES if read_code_blocks(page)]
FENCED_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# The other pages print nothing. Each runs with the tests of its subject, whose compiled programs it reuses.
OUTPUT_CHECKED_PAGES = [
    "README.md",
    "docs/count-models.md",
    "docs/fitting.md",
    "docs/formulas.md",
    "docs/inference.md",
    "docs/kernel.md",
    "docs/likelihood-models.md",
]


def read_examples(page):
    """Return each Python block of `page`, paired with the `text` block that is next on the page, or with ""."""
    blocks = FENCED_BLOCK.findall((ROOT / page).read_text())
    return [
        (source, next_source if next_language == "text" else "")
        for (language, source), (next_language, next_source) in zip(blocks, [*blocks[1:], ("", "")], strict=False)
        if language == "python"
    ]


def read_prose(path):
    return FENCED_BLOCK.sub("", path.read_text())


def read_anchors(path):
    """Return the anchors that GitHub generates for the headings of a Markdown file."""
    headings = re.findall(r"^#+ (.+)$", read_prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", OUTPUT_CHECKED_PAGES)
def test_each_block_runs_and_prints_the_output_shown(page, capsys):
    examples, namespace = read_examples(page), {}
    assert examples
    for source, expected in examples:
        exec(source, namespace)
        assert expected in capsys.readouterr().out  # a page may show an excerpt


@pytest.mark.parametrize("page", CODE_PAGES)
def test_each_block_that_prints_is_followed_by_its_output(page):
    assert [source for source, output in read_examples(page) if "print(" in source and not output.strip()] == []


@pytest.mark.parametrize("page", [page for page in CODE_PAGES if page not in OUTPUT_CHECKED_PAGES])
def test_other_pages_show_no_output_and_are_run_by_another_test(page):
    assert not any(output for _, output in read_examples(page)), f"add {page} to OUTPUT_CHECKED_PAGES"
    assert any(f'run_page("{page}")' in path.read_text() for path in TESTS_DIRECTORY.rglob("test_*.py"))


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve_to_existing_files_and_headings(page):
    broken_links = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(ROOT / page)):
        target = (ROOT / page).parent / file if file else ROOT / page
        if not target.exists() or (anchor and anchor not in read_anchors(target)):
            broken_links.append(f"{file}#{anchor}")
    assert not broken_links


def test_api_reference_lists_every_public_name():
    words = set(re.findall(r"\w+", (ROOT / "docs/api.md").read_text()))
    assert {*jg.__all__, *(name for name in dir(jg.Fit) if not name.startswith("_"))} <= words

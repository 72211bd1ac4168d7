"""The manual's code runs, its links resolve, and its reference tables are complete."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest

import lambdapack as lp
from lambdapack.config import DEFAULTS
from lambdapack.kernels.definition import Kernel

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "benchmarks/README.md"]
PAGES += sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_prose(page):
    return FENCED.sub("", read_page(page))


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md", "docs/language.md"])
def test_the_python_blocks_run_as_one_script(page, tmp_path):
    blocks = [code for language, code in FENCED.findall(read_page(page)) if language == "python"]
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True, timeout=300)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    text = re.sub(r"`[^`]*`", "", read_prose(page))
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", text):
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


def test_the_reference_is_complete():
    declarations = {field.name for field in fields(Kernel)} - {"function", "gpu_function", "name"}
    expected = {
        "docs/routines.md": set(lp.linalg.__all__) - {"LinAlgError"},
        "docs/running.md": set(DEFAULTS),
        "docs/kernels.md": declarations,
    }
    for page, names in expected.items():
        assert not names - set(re.findall(r"`([\w-]+)`", read_prose(page))), page

"""Runs the code samples of the README and of every page in docs/.

A page's Python blocks run in order, in one namespace and an empty folder. A block whose first line is a comment that
names a file, such as `// swish.cpp`, is written to that file instead. `<!-- not run: reason -->` skips the next block.
"""

import re
import sys
import types
from pathlib import Path

import pytest
import torch

import fusedops

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^(?P<skip><!-- not run: \S[^\n]*-->\s*)?^```(?P<language>\w*)\n(?P<code>.*?)^```$", re.M | re.S)
FILE_NAME = re.compile(r"(?://|#) ([\w/-]+\.\w+)\n")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run(page, tmp_path, monkeypatch):
    module = types.ModuleType(f"samples_of_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    torch.compiler.reset()
    text = page.read_text(encoding="utf-8")
    blocks = list(BLOCK.finditer(text))
    assert 2 * len(blocks) == len(re.findall(r"^\s*```", text, re.M)), "a block is indented, or not closed"
    for block in blocks:
        if block["skip"]:
            continue
        if named := FILE_NAME.match(block["code"]):
            Path(named[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(named[1]).write_text(block["code"], encoding="utf-8")
        elif block["language"] == "python":
            if "import onnxruntime" in block["code"]:
                pytest.importorskip("onnxruntime")
            # Blank lines, so that a traceback gives the line of the page.
            padding = "\n" * text.count("\n", 0, block.start("code"))
            exec(compile(padding + block["code"], str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    targets = re.findall(r"\]\((?!\w+:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES if page.name.startswith("api_"))
    listed = set(re.findall(r"^::: (\S+)", text, re.M))
    public = {
        f"{module.__name__}.{name}"
        for module in (fusedops, fusedops.nn, fusedops.testing)
        for name in module.__all__
        if callable(getattr(module, name))
    }
    assert public - listed == set()

"""docs/debugging.md: debug builds, and the files for editors."""

import ast
import json
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

from fusedops.build import toolchain
from fusedops.cli import main
from tests.sdk.libraries import ROOT, TIMEOUT, start_python
from tests.test_docs import BLOCK, FILE_NAME


@pytest.fixture
def page(tmp_path, monkeypatch):
    """The working folder, which holds the page's files."""
    folder = tmp_path / "dé bug"
    folder.mkdir()
    for block in BLOCK.finditer((ROOT / "docs/debugging.md").read_text()):
        if named := FILE_NAME.match(block["code"]):
            (folder / named[1]).write_text(block["code"])
    monkeypatch.chdir(folder)
    return folder


def test_the_sanitizers_first_report_names_the_line_and_a_file_that_lasts(page, own_cache, monkeypatch):
    ask = [[toolchain.find_compiler(), f"-print-file-name={name}"] for name in ("libasan.so", "libstdc++.so")]
    runtimes = [subprocess.check_output(command, text=True).strip() for command in ask]
    if b"clang" in subprocess.check_output([ask[0][0], "--version"]) or not Path(runtimes[0]).is_file():
        pytest.skip("needs gcc's AddressSanitizer")
    monkeypatch.setenv("LD_PRELOAD", " ".join(runtimes))
    monkeypatch.setenv("ASAN_OPTIONS", "detect_leaks=0:stack_trace_format='#%n %s:%l in <%m>'")
    report, _ = start_python("run.py", "-fsanitize=address").communicate(timeout=TIMEOUT)
    assert "heap-buffer-overflow" in report, report
    source, line, library = re.search(r"#0 (.*):(\d+) in <(.*)>", report).groups()
    assert "xs[i + 1]" in Path(source).read_text().splitlines()[int(line) - 1]
    assert Path(library).is_file()


def test_compile_commands_compile_and_keep_other_entries(page):
    other = {"directory": "/", "file": "other.c", "command": "cc -c other.c"}
    database = page / "compile_commands.json"
    database.write_text(json.dumps([other]), encoding="utf-8-sig")
    (page / "headers").mkdir()
    (page / "headers/mine.h").write_text("#include <fusedops/cpu.h>\n#if SIZE != 3\n#error\n#endif\n")
    (page / "mine.cpp").write_text("#include <fusedops/extension.h>\n#include <mine.h>\n")
    for _ in range(2):
        assert main(["compile-commands", "mine.cpp", "differences.cu", "-I", "headers", "-DSIZE=3"]) == 0
    kept, cpp, cu = json.loads(database.read_text())
    assert kept == other and cu["arguments"][0].endswith("nvcc") and "-DSIZE=3" in cu["arguments"]
    subprocess.run([*cpp["arguments"], "-E"], cwd="/", stdout=subprocess.DEVNULL, check=True)


def test_a_damaged_database_is_left_alone(page, capsys):
    (page / "compile_commands.json").write_text("[1]")
    assert main(["compile-commands", "differences.cpp"]) == 1
    assert "mend or remove it" in capsys.readouterr().err and (page / "compile_commands.json").read_text() == "[1]"


def test_a_stub_of_a_library_has_every_op(ops, capsys):
    assert main(["stub", str(ops.path)]) == 0
    stub = types.ModuleType("stub")
    exec(capsys.readouterr().out, vars(stub))
    assert set(stub.__annotations__) == set(ops._operators)


def test_a_stub_of_a_module_has_its_names(ops, capsys, monkeypatch):
    module = types.ModuleType("packaged")
    monkeypatch.setitem(sys.modules, "packaged", module)
    assert main(["stub", "packaged"]) == main(["stub", "no_such_module"]) == 1
    assert re.search("holds no op.*neither a file nor a module", capsys.readouterr().err, re.S)
    module.dense = ops.linear
    assert main(["stub", "packaged"]) == 0
    text = ast.unparse(ast.parse(capsys.readouterr().out))
    assert "x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None=None) -> torch.Tensor:" in text
    assert "dense: _dense" in text and "def __getattr__" in text

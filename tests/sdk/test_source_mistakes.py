"""Mistakes that a compiler lets through."""

import subprocess

import pytest

import fusedops
from fusedops.build import cache, toolchain
from fusedops.build.recipe import Recipe

NO_RETURN = {
    "at all": "int f(int x) { x += 1; }",
    "on one path": "int f(int x) {\n if (x) { return 1; }\n}",
    "after a switch": "int f(int x) {\n switch (x) { case 0: return 1; }\n if (x > 1) { return 2; }\n}",
    "in a switch that returns nothing": "int f(int x) { switch (x) { case 0: x += 1; } }",
    "in a template": "template <typename T> T f(T x) { x += 1; }\nint g() { return f(1); }",
    "in a lambda": "int f(int x) { return [&] { if (x) { return 1; } }(); }",
}
SOUND = """enum class Mode { A, B };
int f(Mode mode) {
  switch (static_cast<Mode>(mode)) {
    case Mode::A: { return '}'; }
    case Mode::B: return sizeof("{(");  // :)
  }
}  // }
int g(int x) { if (x) { return 1; } throw x; }
"""


def build(text, *flags):
    return cache.build(Recipe("tiny", (cache.store_source("tiny", ".cpp", text),), flags))


@pytest.mark.parametrize("text", NO_RETURN.values(), ids=NO_RETURN)
def test_a_function_with_no_return_is_refused(own_cache, text):
    with pytest.raises(fusedops.BuildError, match=r"(?s)without a `return`.*tiny\.cpp:\d+:\d+: "):
        build(text)


def test_sound_code_that_gcc_warns_of_still_builds(own_cache):
    assert build(SOUND).is_file()
    assert build(NO_RETURN["on one path"], "-Wno-return-type").is_file()


def test_a_packaged_plugin_is_held_to_its_returns_too(tmp_path):
    source = tmp_path / "kernel.cpp"
    source.write_text("#include <fusedops/extension.h>\nfusedops::Tensor f(const fusedops::Tensor& x) { x.dim(); }")
    with pytest.raises(fusedops.BuildError, match=r"(?s)without a `return`.*kernel\.cpp:2:"):
        fusedops.build.extension("my_ops._C", [source])


@pytest.mark.parametrize(
    ("text", "symbol"),
    [
        ("extern int i; int copy = i;", "i"),
        (
            "namespace mine { int helper(float, int*); } int f() { return mine::helper(1, 0); }",
            r"mine::helper\(float, int\*\)",
        ),
    ],
)
def test_an_undefined_symbol_is_named_as_it_was_written(own_cache, text, symbol):
    with pytest.raises(fusedops.BuildError, match=f"undefined symbol: {symbol}$"):
        fusedops.load_inline("unlinked", text)


def test_so_is_one_in_a_library_built_elsewhere(tmp_path):
    text = 'int helper(float); const char* marker = "fusedops-plugin-format=1;"; int f() { return helper(1); }'
    command = [toolchain.find_compiler(), "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "built.so"]
    subprocess.run(command, input=text.encode(), check=True)
    with pytest.raises(OSError, match=r"undefined symbol: helper\(float\)"):
        fusedops.load_library(tmp_path / "built.so")

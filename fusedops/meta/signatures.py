"""Checks a kernel's C++ signature against its declaration."""

from fusedops.meta.declaration import OpMeta
from fusedops.meta.errors import DeclarationError
from fusedops.meta.statements import Kernel


def check_signature(op: OpMeta, kernel: Kernel) -> None:
    parameters, results = (part.split(";")[:-1] for part in kernel.signature.split("->"))
    expected = [(slot.cpp_type + "&" * (slot.name in op.inplace), slot.name) for slot in op.inputs]
    expected += [(attr.type, attr.name) for attr in op.attrs]
    expected_results = [slot.cpp_type for slot in op.returned_outputs]

    declared = parameters[:-1] if parameters[-1:] == ["Needs"] else parameters
    if len(declared) != len(expected):
        problem = f"takes {len(declared)} parameters, not {len(expected)}"
    elif wrong := [(name, got) for (want, name), got in zip(expected, declared, strict=True) if got != want]:
        problem = f"takes `{wrong[0][0]}` as {_spell(wrong[0][1])}"
    elif len(results) != len(expected_results) or not all(
        # An absent gradient may be an undefined Tensor or nullopt, as the author likes.
        got == want or (op.order > 0 and want == f"std::optional<{got}>")
        for got, want in zip(results, expected_results, strict=True)
    ):
        problem = f"returns {_spell_results(results)}"
    else:
        return
    wanted = ", ".join(f"{_spell(type_name)} {name}" for type_name, name in expected)
    raise DeclarationError(
        f"the {kernel.device} kernel's signature disagrees with the declaration: it {problem}. "
        f"Expected {_spell_results(expected_results)} ({wanted}), with an optional last parameter fusedops::Needs"
    )


def _spell(type_name: str) -> str:
    by_reference = type_name.startswith(("Tensor", "std::")) and not type_name.endswith("&")
    return f"const {type_name}&" if by_reference else type_name


def _spell_results(types: list[str]) -> str:
    return f"std::tuple<{', '.join(types)}>" if len(types) > 1 else types[0] if types else "void"

"""Names a function that a FUSEDOPS_FUNCTION calls and nobody defined, in place of the compiler's pages of templates."""

import re

# As in include/fusedops/detail/elementwise/real.h.
PROVIDED = (
    "min max clamp abs sign floor round sqrt rsqrt exp expm1 log log1p pow sin cos tanh sigmoid softplus erf "
    "normal_cdf normal_pdf where detach"
)

_ERROR = re.compile(r"(?P<place>.+?:\d+):\d+: error: (?P<text>.*)")
# gcc says which function it is compiling before that function's errors, and clang after each.
_GCC_CONTEXT = re.compile(r": (In (instantiation of|(member )?function)|At global scope)")
_CLANG_CONTEXT = re.compile(r"note: in instantiation of function template specialization")
_IN_A_FUNCTION = re.compile(r"fusedops_scope::own::(\w+)_function::operator\(\)")
_UNKNOWN = re.compile(
    r"^.(\w+). was not declared in this scope|^there are no arguments to .(\w+). that depend"
    r"|^use of deleted function .N fusedops::detail::elementwise::(\w+)\("
    r"|^use of undeclared identifier .(\w+)|^call to deleted function .(\w+)"
)


def explain(log: str) -> str | None:
    """None if the log shows no such call."""
    lines = re.sub(r"\x1b\[[\d;]*[mK]", "", log).splitlines()
    faults = []
    for index, line in enumerate(lines):
        if (error := _ERROR.match(line)) and (unknown := _UNKNOWN.match(error["text"])):
            name = next(filter(None, unknown.groups()))
            # The compiler quotes the source below its error. A name that is not called there is a variable.
            is_called = re.search(rf"\b{name}\s*\(", "".join(lines[index + 1 : index + 2]))
            if is_called and (caller := _IN_A_FUNCTION.search(_context(lines, index))):
                faults.append(f"{error['place']}: error: {caller[1]} calls the unknown function `{name}`")
    if not faults:
        return None
    return "\n".join(
        [
            *dict.fromkeys(faults),
            f"A FUSEDOPS_FUNCTION can call {', '.join(PROVIDED.split())}, and any FUSEDOPS_FUNCTION above it.",
        ]
    )


def _context(lines: list[str], index: int) -> str:
    candidates = (*filter(_GCC_CONTEXT.search, reversed(lines[:index])), *filter(_CLANG_CONTEXT.search, lines[index:]))
    return next(iter(candidates), "")

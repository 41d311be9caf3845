"""Lists what a function's code can reach, without running it."""

import dis
import functools
import itertools
import types
from dataclasses import dataclass
from typing import NamedTuple

# Instructions that work only on local variables and on values that the function already holds, from Python 3.10 to
# 3.15. Any other refuses the function: a store, an import, a `with`, a `try`, an inner function, or a new instruction.
_HARMLESS = (
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT"),
    *("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL", "DELETE_FAST"),
    *("CALL", "PRECALL", "KW_NAMES", "PUSH_NULL", "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS"),
    *("JUMP", "POP_JUMP", "NOT_TAKEN", "GET_ITER", "FOR_ITER", "END_FOR", "POP_ITER", "UNPACK_SEQUENCE"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BUILD_STRING", "LIST_EXTEND", "FORMAT_"),
    *("POP_TOP", "COPY", "SWAP", "DUP_TOP", "ROT_", "NOP", "RESUME"),
)
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_COMPARISONS = ("IS_OP", "CONTAINS_OP", "COMPARE_OP")
_NONE_TESTS = ("POP_JUMP_IF_NO", "POP_JUMP_FORWARD_IF_NO")

SELF, GLOBAL, CLOSURE = "self", "global", "closure"


class Chain(NamedTuple):
    """A name and the attributes that follow it, such as `self.config.scale` or `torch.tanh`."""

    root: str  # SELF, GLOBAL or CLOSURE
    names: tuple[str, ...]
    is_kept: bool  # False if the value is only called, or only compared with None


_BARE_SELF = Chain(SELF, (), True)


@dataclass(frozen=True)
class Code:
    chains: tuple[Chain, ...]
    attributes: frozenset[str]  # those of anything else, such as a local variable or a result
    compares: bool  # whether it has a comparison, other than with None
    refusal: str | None


@functools.lru_cache(maxsize=4096)
def inspect_code(code: types.CodeType, is_method: bool) -> Code:
    own_name = code.co_varnames[0] if is_method and code.co_argcount else None
    chains: list[Chain] = []
    attributes: set[str] = set()
    refusal, in_chain, loops_over_self = None, False, 0
    instructions = list(dis.get_instructions(code))
    for each in instructions:
        name, in_chain = each.opname, in_chain and not each.is_jump_target
        if name == "EXTENDED_ARG":
            continue
        if name in _ATTRIBUTE_LOADS:
            if in_chain:
                is_called = name == "LOAD_METHOD" or "NULL|self" in each.argrepr
                chains[-1] = Chain(chains[-1].root, (*chains[-1].names, each.argval), not is_called)
            else:
                attributes.add(each.argval)
            continue
        if in_chain and name == "GET_ITER" and chains[-1] == _BARE_SELF:
            loops_over_self += 1
        if in_chain and name.startswith(_NONE_TESTS):
            chains[-1] = chains[-1]._replace(is_kept=False)
        # Python 3.13 joins two loads or stores of variables into one instruction.
        variables = each.argval if "FAST" in name and isinstance(each.argval, tuple) else (each.argval,)
        in_chain = False
        if name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and each.argval in code.co_freevars):
            chains.append(Chain(GLOBAL if name == "LOAD_GLOBAL" else CLOSURE, (each.argval,), True))
            in_chain = True
        elif ("FAST" in name or name == "LOAD_DEREF") and own_name is not None and own_name in variables:
            chains += [_BARE_SELF] * variables.count(own_name)
            in_chain = variables[-1] == own_name
            if name.startswith(("STORE", "DELETE")) and own_name in variables[: max(name.count("STORE"), 1)]:
                refusal = refusal or f"it assigns to `{own_name}`"
        elif name.startswith(("STORE", "DELETE")) and "FAST" not in name:
            refusal = refusal or f"it stores {f'`{each.argval}`' if each.argval else 'an item'}"
        elif not name.startswith(_HARMLESS):
            refusal = refusal or f"its code does more than call functions and compute ({name})"
    if sum(chain.root == SELF and not chain.names for chain in chains) > loops_over_self:
        refusal = refusal or f"it calls `{own_name}`, or passes it on"
    compares = any(b.opname in _COMPARISONS and a.argrepr != "None" for a, b in itertools.pairwise(instructions))
    return Code(tuple(chains), frozenset(attributes), compares, refusal)

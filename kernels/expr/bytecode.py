"""What in a function's bytecode rules tracing out."""

from functools import lru_cache
from itertools import pairwise
from types import CodeType

from minphi.kernels.compile.captures import instructions
from minphi.kernels.expr.operations import Untraceable

# These could keep something from one path to the next, or tell a symbol from a number.
_REFUSED = {
    **dict.fromkeys(("BUILD_LIST", "BUILD_SET", "BUILD_MAP", "BUILD_CONST_KEY_MAP"), "a container"),
    **dict.fromkeys(("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR"), "an assignment to outside"),
    **{"RAISE_VARARGS": "raise", "PUSH_EXC_INFO": "try", "IMPORT_NAME": "import"},
}


@lru_cache(maxsize=256)
def checked_opcodes(code: CodeType) -> frozenset[str]:
    steps = instructions(code)
    for before, step in pairwise(steps):
        found = _REFUSED.get(step.opname)
        if step.opname == "STORE_DEREF" and step.argval in code.co_freevars:
            found = _REFUSED["STORE_GLOBAL"]
        if step.opname == "IS_OP" and (before.opname, before.argval) != ("LOAD_CONST", None):
            found = "an `is` that tests for something other than None"
        if found:
            raise Untraceable(f"{code.co_name} has {found}")
    return frozenset(step.opname for step in steps)

"""What a command line can name: users' specs and modules, and the arguments of a call."""

import ast
import importlib
import importlib.util
import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from minphi.core.op import Op
from minphi.eager.by_name import op_named
from minphi.eager.spec import TensorSpec
from minphi.extension.specs import load_ops
from minphi.testing.cases import SHAPE, made_up_attributes

_CONSTANTS = "true", "false", "none"
_TENSOR = re.compile(
    r"(?P<dtype>\w*)\[(?P<shape>[\d, ]*)\](?:@(?P<device>\w+(?::\d+)?))?(?::(?P<layout>\w+))?"
)


def load(source: str) -> None:
    """A spec's `impl` paths and a module are looked for in the current directory too."""
    path = Path(source)
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    if path.suffix.lower() in (".yaml", ".yml"):
        load_ops(path)
    elif path.suffix != ".py":
        importlib.import_module(source)
    elif not path.is_file():
        raise ValueError(f"--load: {source!r} is not a file; check the path")
    else:
        sys.path.append(str(path.resolve().parent))
        spec = importlib.util.spec_from_file_location(path.stem, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        sys.modules.setdefault(path.stem, module)
        spec.loader.exec_module(module)


def call_arguments(
    op: Op, words: Sequence[str], device: str, dtype: str
) -> tuple[list[object], dict[str, object]]:
    def parse(text: str, is_input: bool) -> object:
        if is_input and (match := _TENSOR.fullmatch(text)):
            shape = map(int, match["shape"].replace(",", " ").split())
            layout = match["layout"] or "NCHW"
            return TensorSpec(shape, match["dtype"] or dtype, match["device"] or device, layout)
        try:
            return ast.literal_eval(text.capitalize() if text in _CONSTANTS else text)
        except (ValueError, SyntaxError, RecursionError):
            return text

    positional, named = list[object](), {}
    for word in words:
        name, equals, text = word.partition("=")
        if equals and name.isidentifier():
            named[name] = parse(text, name in op.inputs)
        else:
            positional.append(parse(word, len(positional) < len(op.inputs)))
    return positional, named


def example_arguments(options: Namespace) -> tuple[list[object], dict[str, object]]:
    """Those that the command gives. Without positional ones, the rest are made up."""
    op = op_named(options.op)[0]
    positional, named = call_arguments(op, options.arguments, options.device, options.dtype)
    if not positional:
        tensor = TensorSpec(SHAPE, options.dtype, options.device)
        named = made_up_attributes(op) | dict.fromkeys(op.inputs, tensor) | named
    return positional, named

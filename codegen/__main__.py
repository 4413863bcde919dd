"""`python -m codegen`, from the repository root, rewrites the generated files."""

import sys
from pathlib import Path

from .document import read_text
from .emit import emit_api, emit_table
from .entries import read_spec
from .errors import SpecError
from .reference import emit_reference


def generate(root: Path) -> dict[Path, str]:
    ops = read_spec([("ops.yaml", read_text(root / "ops.yaml"))])
    return {
        root / "minphi/api.py": emit_api(ops),
        root / "minphi/op_table.py": emit_table(ops),
        root / "docs/reference.md": emit_reference(ops),
    }


if __name__ == "__main__":
    try:
        generated = generate(Path.cwd())
    except (SpecError, OSError) as error:
        sys.exit(f"codegen: {error}")
    for path, text in generated.items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path}")

"""`python -m codegen`, from the repository root, rewrites the generated modules."""

import sys
from pathlib import Path

from .emit import emit_api, emit_table
from .spec import SpecError, parse_spec


def generate(root: Path) -> dict[Path, str]:
    ops = parse_spec((root / "ops.yaml").read_text(encoding="utf-8"), "ops.yaml")
    return {root / "minphi/api.py": emit_api(ops), root / "minphi/op_table.py": emit_table(ops)}


if __name__ == "__main__":
    try:
        generated = generate(Path.cwd())
    except (SpecError, OSError) as error:
        sys.exit(f"codegen: {error}")
    for path, text in generated.items():
        path.write_text(text, encoding="utf-8")
        print(f"wrote {path}")

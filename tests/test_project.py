"""The checkout's layout, and the examples in the docs."""

import ast
import doctest
import graphlib
import json
import re
import tomllib

import pytest

import minphi as mp
from tests.support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("name", ["kernels", "codegen", "ops.yaml"])
def test_the_package_links_to_the_top_level(name):
    assert (ROOT / "minphi" / name).is_symlink()
    assert (ROOT / "minphi" / name).resolve() == (ROOT / name).resolve()


def test_the_checkout_does_not_hide_an_installed_package_named_kernels(tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels" / "__init__.py").write_text("OWNER = 'theirs'")
    code = f"""
        import sys; sys.path.insert(1, {str(tmp_path)!r})  # after the checkout
        import kernels, minphi as mp
        print(kernels.OWNER, mp.add([1.0], [2.0]))
    """
    assert run_python(code) == "theirs [3.]"


def test_every_package_is_listed_for_the_wheel():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {
        ".".join(("minphi", *path.parent.relative_to(ROOT).parts)).replace(
            "minphi.minphi", "minphi"
        )
        for top in ("minphi", "kernels", "codegen")
        for path in (ROOT / top).rglob("*.py")
    }
    assert found == set(listed)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    files = {
        ".".join(("minphi", *path.relative_to(ROOT).with_suffix("").parts)).replace(
            "minphi.minphi", "minphi"
        ): path
        for top in ("minphi", "kernels")
        for path in (ROOT / top).rglob("*.py")
        if path.name != "__init__.py"
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                named = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                imports[module] |= named & files.keys()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files)


def test_the_public_names_exist_and_are_documented():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in mp.__all__ if not hasattr(mp, name) or name not in text] == []


def test_every_link_in_the_docs_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / (name or page.name)
            assert target.exists(), page.name
            text = target.read_text("utf-8") if anchor else ""
            headings = [re.sub(r"[^\w -]", "", h) for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert anchor in ["", *(h.lower().replace(" ", "-") for h in headings)], page.name


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_every_loss_in_the_published_report_is_listed(device):
    report = json.loads((ROOT / f"docs/{device}.json").read_text("utf-8"))
    losses = (ROOT / "docs/performance.md").read_text("utf-8").partition("## Losses")[2]
    worst = {
        row["id"]: min(ratio for peer, ratio in row["speedup"].items() if peer != "formula")
        for row in report["rows"]
    }
    worst |= {j["id"]: min(j["wall_us"].values()) / j["wall_us"]["minphi"] for j in report["jobs"]}
    for name, ratio in worst.items():
        assert ratio >= 1 or re.search(rf"{name} .*{ratio:.2f}", losses), name


@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize(
    "page",
    [pytest.param(p, id=p.name, marks=[pytest.mark.gpu] * p.name.startswith("gpu")) for p in PAGES],
)
def test_examples(page, mock, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8").replace("```", "")
    for library in ("cupy", "dask", "jax", "torch"):
        if f">>> import {library}" in text:
            pytest.importorskip(library)
    examples = doctest.DocTestParser().get_doctest(
        text, {"__name__": "docs"}, page.name, str(page), 0
    )
    assert len(examples.examples) >= text.count("python\n")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    assert runner.run(examples, clear_globs=False).failed == 0  # torch.compile keeps names there

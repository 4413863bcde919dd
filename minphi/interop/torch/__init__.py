"""PyTorch: its tensors, its autograd and its tracers. Importing this does not import torch."""

import importlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec
from types import ModuleType

OLDEST_VERSION = "2.8"


def is_supported() -> bool:
    release = tuple(map(int, str(sys.modules["torch"].__version__).split(".")[:2]))
    return release >= tuple(map(int, OLDEST_VERSION.split(".")))


def check_version() -> None:
    if not is_supported():
        raise RuntimeError(
            f"minphi needs torch {OLDEST_VERSION} or later, and this is "
            f"{sys.modules['torch'].__version__}; upgrade torch, or pass NumPy arrays"
        )


def register_operator() -> None:
    """Now, or when torch is imported: an exported program may be loaded before any op has run."""
    if not hasattr(sys.modules.get("torch"), "export"):
        sys.meta_path.insert(0, _AfterTorch())
    elif is_supported():
        # A torch that we do not fit must still import. The error recurs at its first tensor.
        with suppress(AttributeError, ImportError):
            importlib.import_module("minphi.interop.torch.operator")


class _AfterTorch:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == "torch" else ()
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and (loader := spec.loader):
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                if module.__name__ == "torch" and hasattr(module, "export"):
                    register_operator()

            loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

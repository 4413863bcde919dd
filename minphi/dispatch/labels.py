"""pandas and xarray operands. Ops combine by position, so labels that disagree are refused."""

import itertools
from collections.abc import Iterable
from functools import lru_cache

from minphi.core.op import Array


def is_labelled(value: object) -> bool:
    return _is_labelled_type(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _is_labelled_type(kind: type) -> bool:
    return any(str(base.__module__).startswith(("pandas", "xarray")) for base in kind.__mro__)


def check_labels(
    where: str, named: Iterable[tuple[str, Array]], broadcasts: bool, leading: bool = False
) -> None:
    """Axes are paired from the last, or the first if the operands share their `leading` ones.

    If the op neither does that nor `broadcasts`, only equal shapes are compared.
    """
    labelled = [(name, value) for name, value in named if is_labelled(value)]
    for (name, value), (other_name, other) in itertools.combinations(labelled, 2):
        if not (broadcasts or leading or value.shape == other.shape):
            continue
        own, others = _axes(value), _axes(other)
        count = min(len(own), len(others))
        for axis in range(count) if leading else reversed(range(-count, 0)):
            (dim, index), (other_dim, other_index) = own[axis], others[axis]
            if None not in (dim, other_dim) and dim != other_dim:
                problem = f"dimensions {value.dims} and {other.dims}; transpose or broadcast one"
            elif index is not None and other_index is not None and not index.equals(other_index):
                problem = f"different labels on axis {axis}; align them"
            else:
                continue
            raise ValueError(
                f"{where}: {name} and {other_name} have {problem}, "
                "or pass their .to_numpy() to combine them by position"
            )


def _axes(value: Array) -> list[tuple[object, Array]]:
    """Each axis's dimension name and pandas index. Either may be None."""
    if hasattr(type(value), "dims"):
        return [(dim, getattr(value, "indexes", {}).get(dim)) for dim in value.dims]
    return [(None, index) for index in getattr(value, "axes", ())]

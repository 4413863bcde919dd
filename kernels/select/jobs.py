"""What a selection is to find in each row, for either backend's engine."""

from enum import Enum, auto
from typing import Generic, NamedTuple

from minphi.core.dtypes import DType
from minphi.core.quantiles import METHODS
from minphi.kernels.plan.rows import Rows
from minphi.kernels.plan.spaces import Word

PLACE_WORDS = 3


class Kind(Enum):
    KTH = auto()  # an element, and its index
    TOP = auto()  # the elements up to a rank, and their indices
    QUANTILE = auto()  # values between two neighbours
    PLACES = auto()  # for each of those: both indices, and the bits of the upper one's weight


KTH, TOP, QUANTILE, PLACES = Kind


class Variant(NamedTuple):
    """All of a job that machine code depends on."""

    kind: Kind
    dtype: DType

    @property
    def has_quantiles(self) -> bool:
        return self.kind in (QUANTILE, PLACES)

    def describe(self, backend: str) -> str:
        name = {KTH: "kthvalue", TOP: "topk", QUANTILE: "quantile", PLACES: "quantile_grad"}
        return f"{name[self.kind]} for the {backend} ({self.dtype})"


class Sizes(NamedTuple, Generic[Word]):
    """A kernel's first constants. Steps are in elements."""

    length: Word
    step: Word
    rows: Word
    out_step: Word
    index_step: Word
    rank: Word  # of the element, or of the last of the top ones
    flip: Word  # all ones for a descending order
    is_sorted: Word
    method: Word
    skips_nan: Word
    quantiles: Word  # how many


class Job(NamedTuple):
    """Its launch takes the addresses of the rows, the values and the indices."""

    variant: Variant
    rows: Rows
    rank: int = 0
    is_descending: bool = False
    is_sorted: bool = False
    quantiles: tuple[float, ...] = ()
    method: str = METHODS[0]
    skips_nan: bool = False

    @property
    def sizes(self) -> Sizes[int]:
        rows, method = self.rows, METHODS.index(self.method)
        return Sizes(
            rows.length, rows.step, rows.total, rows.steps[0], rows.steps[1], self.rank,
            -self.is_descending, self.is_sorted, method, self.skips_nan, len(self.quantiles),
        )  # fmt: skip

    @property
    def most_ranks(self) -> int:
        return 2 * len(self.quantiles) or 1


class Route(NamedTuple):
    """A gradient's kernel, which carries values to or from the indexed elements of rows.

    Its launch takes the addresses of the rows, the values and the indices. Of its `Sizes`, `rank`
    is that of a row's last value.
    """

    dtype: DType
    gathers: bool
    has_weights: bool  # its indices are `PLACES`
    is_widened: bool = False  # the rows are float32, and the values a half type

    @property
    def adds(self) -> bool:
        return self.has_weights and not self.gathers

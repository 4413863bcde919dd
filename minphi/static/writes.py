"""What a program does before it updates its callers' arrays in place."""

from collections.abc import Callable, Mapping, Sequence
from operator import add, gt

import numpy as np

from minphi.core.op import Array, Arrays
from minphi.core.regions import Region, RegionIndex, address_space
from minphi.dispatch.gradient import picker
from minphi.dispatch.libraries import ExternalArray, library_of, region_of
from minphi.static.arguments import Parameter
from minphi.static.steps import Role, Step, Value


class Writes:
    def __init__(
        self,
        name: str,
        steps: Sequence[Step],
        parameters: Sequence[Parameter],
        externals: Mapping[Value, Mapping[int, ExternalArray]],
    ) -> None:
        used = dict.fromkeys(value for step in steps for value in step.operands)
        given = [v for v in used if v.role is not Role.COMPUTED and not v.meta.is_number]
        self.values = {value for step in steps for value in step.writes}.intersection(given)
        positions = {parameter.value: at for at, parameter in enumerate(parameters)}
        self._name, self._parameters = name, parameters
        # The arrays among the arguments that a step uses, with their positions.
        self._arguments = {v: positions[v] for v in given if v in positions}
        self._constants = {v: v.region for v in given if v not in positions}
        self._targets = [at for value, at in self._arguments.items() if value in self.values]
        self._externals = [e for v in self.values for e in externals.get(v, {}).values()]
        self._spaces = {address_space(value.meta.device) for value in self.values}
        self._pick = picker(list(self._arguments.values()))
        self._constant_addresses = [0] * len(self._constants)
        spans = [value.meta.byte_span() for value in self._arguments]
        spans += [(region.low, region.high) for region in self._constants.values()]
        self._lows, self._highs = [low for low, _ in spans], [high for _, high in spans]
        self._is_written = [v in self.values for v in (*self._arguments, *self._constants)]
        self._notifiers: dict[type, Callable[[Array], None]] = {}
        self._apart_at: Arrays | None = None

    def prepare(self, given: Sequence[Array], addresses: Array) -> None:
        """`addresses` are the arguments'; None if one is not laid out as its example is."""
        if addresses is None:
            self._check_apart(given)
        elif (addresses := self._pick(addresses)) != self._apart_at:
            if self._arguments and self._may_overlap([*addresses, *self._constant_addresses]):
                self._check_apart(given)
            self._apart_at = addresses
        for at in self._targets:
            if (kind := type(array := given[at])) is not np.ndarray:
                if kind not in self._notifiers:
                    self._notifiers[kind] = library_of(array).note_written
                self._notifiers[kind](array)
        for external in self._externals:
            external.note_written()
        for space in self._spaces:
            if space.watches:
                for value in self.values:
                    self._region(value, given).note_write(self._name)
                break

    def _may_overlap(self, addresses: list[int]) -> bool:
        lows, highs = (list(map(add, addresses, ends)) for ends in (self._lows, self._highs))
        if not any(map(gt, sorted(highs), sorted(lows)[1:])):
            return False
        end = written_end = 0
        for low, high, is_written in sorted(zip(lows, highs, self._is_written, strict=True)):
            if low < (end if is_written else written_end):
                return True
            end = max(end, high)
            if is_written:
                written_end = high
        return False

    def _check_apart(self, given: Sequence[Array]) -> None:
        """The plan takes each argument for a separate tensor."""
        regions = {v: self._region(v, given) for v in (*self._arguments, *self._constants)}
        index = RegionIndex[Value]()
        for value, region in regions.items():
            index.add(region, value)
        for target, region in regions.items():
            for other in index.near(region) if target in self.values else ():
                at = self._arguments.get(target, self._arguments.get(other))
                if at is not None and other is not target and region.overlaps(regions[other]):
                    raise ValueError(
                        f"{self._parameters[at].where} shares memory with another operand, "
                        "and one is updated in place; pass a copy"
                    )

    def _region(self, value: Value, given: Sequence[Array]) -> Region:
        return self._constants.get(value) or region_of(given[self._arguments[value]])

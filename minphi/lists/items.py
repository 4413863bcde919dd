"""What a list's items have in common if they have one signature, and the checks of an item."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from minphi.core.devices import get_backend
from minphi.core.kernel import ListItem, PlannedKernel
from minphi.core.meta import HOST
from minphi.core.modes import checks_numerics
from minphi.core.op import Array
from minphi.dispatch.arguments import Call, Target
from minphi.dispatch.bind import Libraries
from minphi.dispatch.call import attribute_key, bind_arrays, check_operands, direct_metas
from minphi.dispatch.inplace import (
    check_apart,
    check_fit,
    check_targets,
    into_targets,
    writes_directly,
)
from minphi.dispatch.instruments import Check, checks_of
from minphi.dispatch.libraries import (
    ArrayLibrary,
    deciding_library,
    library_of,
    metas_of,
)
from minphi.dispatch.prepare import Metas, Plan, prepare
from minphi.lists.arguments import blaming


@dataclass(eq=False)
class ItemPlan:
    plan: Plan
    metas: Metas  # of the operands, with any of `out=`
    libraries: Libraries
    home: ArrayLibrary
    targets: Sequence[Target]
    checks: Sequence[Check]
    item: ListItem | None  # None if it runs by itself

    def __post_init__(self) -> None:
        pairs = zip(self.libraries, self.metas, strict=True)
        self.address_readers: list[Callable[[Array], object]] = [
            library.address_reader(meta) if meta else lambda _: None for library, meta in pairs
        ]
        # Host scalars beside a GPU's tensors, which the kernel takes by value.
        forms = enumerate(zip(self.plan.inputs, self.plan.kernel_inputs, strict=True))
        self.by_value = tuple([at for at, (old, new) in forms if old != new])


def item_key(call: Call) -> Hashable | None:
    """None if the operands cannot be told from their keys alone."""
    keys = [library_of(operand).key(operand) for operand in call.operands]
    return None if None in keys else (attribute_key(call.op, call.attributes), *keys)


def plan_item(call: Call, varying: frozenset[str]) -> ItemPlan | None:
    """None if it cannot go straight to a kernel. It raises if the call would."""
    libraries = list(map(library_of, call.operands))
    pairs = zip(libraries, call.operands, strict=True)
    if any(not library.is_plain(one) or library.records_ops(one) for library, one in pairs):
        return None
    check_operands(call)
    home = deciding_library(call)
    if home.intercept(call) or (metas := direct_metas(call, libraries, home)) is None:
        return None
    plan = prepare(call.op, metas, call.attributes, call.options)
    check_fit(call, metas, plan.outputs)
    direct, item = into_targets(plan, call.targets, metas), None
    if _can_share(direct) and writes_directly(plan, call.targets, metas):
        code = plan.kernel.load()
        assert isinstance(code, PlannedKernel)
        item = code.plan_item(direct.signature(get_backend(plan.device)), varying)
    if item is None:
        bind_arrays(call, home)  # so that a kernel which does not compile raises now
    return ItemPlan(direct, metas, libraries, home, call.targets, checks_of(call, plan), item)


def _can_share(plan: Plan) -> bool:
    if not plan.kernel.is_elementwise or checks_numerics():
        return False
    conversions = plan.conversions()
    return plan.device == plan.kernel_device and all(
        step.target.is_number and step.source.device == HOST for step in conversions
    )


def check_items(calls: Sequence[Call]) -> None:
    """Raises what calls that write would, short of running them."""
    known: dict[Hashable, Sequence[Check]] = {}
    for i, call in enumerate(calls if any(call.targets for call in calls) else ()):
        with blaming(i):
            check_operands(call)
            for library in set(map(library_of, call.operands)) if call.targets else ():
                library.check_ahead(call)
            is_plain = all(library_of(one).is_plain(one) for one in call.operands)
            key = item_key(call) if is_plain else None
            if not is_plain:
                call = call._replace(operands=tuple(map(_imported, call.operands, call.labels)))
                check_targets(call)  # since only an import shows that an array is read-only
            if key is None or (checks := known.get(key)) is None:
                plan = prepare(call.op, metas := metas_of(call), call.attributes, call.options)
                check_fit(call, metas, plan.outputs)
                checks = known[key] = checks_of(call, plan)
            for check in checks:
                check(call.operands)
            arrays = [call.operands[target.position] for target in call.targets]
            if len(arrays) > 1 and all(library_of(one).is_plain(one) for one in arrays):
                check_apart(call.targets, arrays)


def _imported(operand: Array, where: str) -> Array:
    library = library_of(operand)
    return operand if library.records_ops(operand) else library.imported(operand, where).operand

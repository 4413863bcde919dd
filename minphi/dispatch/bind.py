"""The bound call: a plan, and the launch that carries it out on any library's arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from minphi.core.attributes import Attributes
from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.kernel import Launch, PlannedKernel
from minphi.core.meta import TensorMeta
from minphi.core.op import Array, Run
from minphi.dispatch.fallback import permit_fallback
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.libraries import ArrayLibrary, evaluate
from minphi.dispatch.numerics import check_results
from minphi.dispatch.observers import activity_of, profiler
from minphi.dispatch.plain import bind_plain
from minphi.dispatch.prepare import Plan, plan_following
from minphi.dispatch.transforms import converter, copier

Libraries = Sequence[ArrayLibrary]


class BoundCall:
    """A planned kernel with nothing to convert is launched by addresses; the rest take buffers."""

    def __init__(self, plan: Plan) -> None:
        self.plan, code = plan, plan.kernel.load()
        self._launch: Launch | Run
        if not any(plan.outputs):
            self._launch = lambda buffers, attributes: None
        elif not plan.is_direct:
            self._launch = _with_conversions(plan)
        elif isinstance(code, PlannedKernel):
            self._launch = code.plan(plan.signature(get_backend(plan.kernel_device)))
        else:
            self._launch = bind_plain(code, plan, _bind_following)

    def on(self, libraries: Libraries, home: ArrayLibrary, targets: Mapping[int, int]) -> Run:
        """A function of operands from `libraries`, whose results `home` allocates.

        `targets` gives, for some outputs, the position of the operand to write instead. It is
        written out as source, because loops over the operands would add a third to a small call.
        """
        plan, launch = self.plan, self._launch
        helpers: list[object] = []  # which the source calls f0, f1 and so on

        def argument(variable: str, meta: TensorMeta | None, library: ArrayLibrary) -> str:
            if meta is None:
                return "None"
            if isinstance(launch, Launch):
                return library.address(meta).format(variable)
            helpers.append(library.buffer_reader(meta))
            return f"f{len(helpers) - 1}({variable})"

        lines = ["".join([f"x{i}, " for i in range(len(libraries))]) + "= operands"]
        arguments, results = [], []
        if isinstance(launch, Launch) and launch.numbers:
            arguments.append("*f0(attributes)")
            helpers.append(launch.numbers)
        for i, (name, meta) in enumerate(zip(plan.op.inputs, plan.inputs, strict=True)):
            arguments.append(argument(f"x{i}", None if name in plan.unread else meta, libraries[i]))
        for i, meta in enumerate(plan.outputs):
            result, library = f"y{i}" if meta else "None", home
            if i in targets:
                result, library = f"x{targets[i]}", libraries[targets[i]]
            elif meta:
                lines.append(f"try: y{i} = f{len(helpers)}()")
                lines.append(f"except RuntimeError: y{i} = home.allocate(plan.outputs[{i}])")
                helpers.append(home.allocator(meta))
            arguments.append(argument(result, meta, library))
            results.append(result)
        call = "launch({})" if isinstance(launch, Launch) else "launch(({}), attributes)"
        returned = "tuple.__new__(plan.op.result_type, ({}))" if len(results) > 1 else "{}"
        lines += call.format(", ".join(arguments)), "return " + returned.format(", ".join(results))
        function = launch.run if isinstance(launch, Launch) else launch
        return _compiled("\n        ".join(lines), len(helpers))(function, plan, home, *helpers)

    def on_buffers(self) -> Run:
        """A function of a buffer for each input, then each output, as a program holds them."""
        count, outputs = len(self.plan.inputs), range(len(self.plan.outputs))
        if not isinstance(self._launch, Launch):
            return self._launch
        return self.on([BUFFERS] * (count + len(outputs)), BUFFERS, {i: count + i for i in outputs})

    def fixed(self, buffers: Sequence[Buffer]) -> Callable[[], Array]:
        """`on_buffers`, for buffers that never move and that the caller keeps alive."""
        plan = self.plan
        if not (launch := self.by_addresses()):
            return partial(self.on_buffers(), buffers, plan.attributes)
        pairs = zip(buffers, plan.inputs + plan.outputs, strict=True)
        addresses = [None if b is None else m and BUFFERS.address_reader(m)(b) for b, m in pairs]
        return partial(launch, *addresses)

    def by_addresses(self) -> Callable[..., None] | None:
        """The launch for the plan's own attributes, if the kernel takes addresses."""
        if not isinstance(launch := self._launch, Launch):
            return None
        if launch.numbers:
            return partial(launch.run, *launch.numbers(self.plan.attributes))
        return launch.run


@lru_cache(maxsize=1024)
def _compiled(body: str, helpers: int) -> Callable[..., Run]:
    header = f"def function(launch, plan, home, {', '.join(f'f{i}' for i in range(helpers))}):"
    return evaluate(f"{header}\n    def run(operands, attributes):\n        {body}\n    return run")


def bare(plan: Plan) -> Plan:
    """The plan of the kernel alone, without the conversions around it."""
    inputs, outputs = plan.kernel_inputs, plan.kernel_outputs
    return replace(plan, inputs=inputs, outputs=outputs, is_buffered=False, is_checked=False)


def _bind_following(plan: Plan) -> Run:
    """What `ctx.next()` runs, on the buffers of the kernel that hands the call over."""
    following = plan_following(plan)
    run, selection = BoundCall(following).on_buffers(), following.selection
    falls_back = selection.is_fallback and not plan.selection.is_fallback
    copied = sum(step.nbytes for step in following.conversions())
    activity = activity_of(following, following.op.name, copied)._replace(fallback=falls_back)

    def hand_over(buffers: Sequence[Buffer], attributes: Attributes) -> None:
        if falls_back:
            permit_fallback(selection, get_backend(plan.device))
        (profiler.observer(run, activity) if profiler.observer else run)(buffers, attributes)

    return hand_over


def _with_conversions(plan: Plan) -> Run:
    kernel, count = BoundCall(bare(plan)).on_buffers(), len(plan.inputs)
    inputs = enumerate(zip(plan.inputs, plan.kernel_inputs, strict=True))
    before = [(i, converter(old, new)) for i, (old, new) in inputs if old and new and old != new]
    after = []
    for i, (old, new) in enumerate(zip(plan.kernel_outputs, plan.outputs, strict=True), count):
        if old and new and (old != new or plan.is_buffered or plan.is_checked):
            after.append((i, BUFFERS.allocator(old), copier(old, new)))

    def run(buffers: Sequence[Buffer], attributes: Attributes) -> None:
        handed = list(buffers)
        for i, convert in before:
            handed[i] = None if buffers[i] is None else convert(buffers[i])
        for i, allocate, _ in after:
            handed[i] = allocate()
        kernel(handed, attributes)
        if plan.is_checked:
            check_results(plan, handed)
        for i, _, copy in after:
            copy(handed[i], buffers[i])

    return run

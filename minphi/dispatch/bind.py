"""The bound call: a plan, and the launch that carries it out on any library's arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from minphi.core.attributes import Attributes
from minphi.core.backend import Buffer
from minphi.core.devices import get_backend
from minphi.core.kernel import Launch, PlannedKernel, Signature
from minphi.core.meta import TensorMeta
from minphi.core.op import Array, Run
from minphi.dispatch.host_arrays import BUFFERS
from minphi.dispatch.libraries import ArrayLibrary, evaluate
from minphi.dispatch.plain import bind_plain
from minphi.dispatch.prepare import Plan
from minphi.dispatch.transforms import converter, copier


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
            self._launch = code.plan(_signature(plan))
        else:
            self._launch = bind_plain(code, plan)

    def on(
        self, libraries: Sequence[ArrayLibrary], home: ArrayLibrary, targets: Mapping[int, int]
    ) -> Run:
        """A function of operands from `libraries`, whose results `home` allocates.

        `targets` gives, for some outputs, the position of the operand to write instead.
        """
        plan, launch = self.plan, self._launch
        by_address = isinstance(launch, Launch)
        helpers: list[object] = []

        def helper(function: object) -> str:
            helpers.append(function)
            return f"f{len(helpers) - 1}"

        def argument(variable: str, meta: TensorMeta | None, library: ArrayLibrary) -> str:
            if meta is None:
                return "None"
            if by_address:
                return library.address(meta).format(variable)
            return f"{helper(library.buffer_reader(meta))}({variable})"

        arguments, allocations, results = [], [], []
        for i, (name, meta) in enumerate(zip(plan.op.inputs, plan.inputs, strict=True)):
            arguments.append(argument(f"x{i}", None if name in plan.unread else meta, libraries[i]))
        for i, meta in enumerate(plan.outputs):
            result, library = f"y{i}" if meta else "None", home
            if i in targets:
                result, library = f"x{targets[i]}", libraries[targets[i]]
            elif meta:
                allocations.append((result, helper(home.allocator(meta)), i))
            arguments.append(argument(result, meta, library))
            results.append(result)
        source = len(libraries), len(helpers), by_address, tuple(allocations), tuple(arguments)
        run: Run = _template(*source, tuple(results))(
            launch.run if isinstance(launch, Launch) else launch, plan, home, *helpers
        )
        return run

    def on_buffers(self) -> Run:
        """A function of a buffer for each input, then each output, as a program holds them."""
        count, outputs = len(self.plan.inputs), range(len(self.plan.outputs))
        if not isinstance(self._launch, Launch):
            return self._launch
        return self.on([BUFFERS] * (count + len(outputs)), BUFFERS, {i: count + i for i in outputs})

    def fixed(self, buffers: Sequence[Buffer]) -> Callable[[], Array]:
        """`on_buffers`, for buffers that never move and that the caller keeps alive."""
        plan, launch = self.plan, self._launch
        if not isinstance(launch, Launch):
            return partial(launch, buffers, plan.attributes)
        pairs = zip(buffers, plan.inputs + plan.outputs, strict=True)
        return partial(
            launch.run,
            *[None if b is None or m is None else BUFFERS.address_reader(m)(b) for b, m in pairs],
        )


@lru_cache(maxsize=1024)
def _template(
    operands: int,
    helpers: int,
    by_address: bool,
    allocations: tuple[tuple[str, str, int], ...],
    arguments: tuple[str, ...],
    results: tuple[str, ...],
) -> Callable[..., Run]:
    """Written out as source, because loops over the operands would add a third to a small call."""
    lines = ["".join(f"x{i}, " for i in range(operands)) + "= operands"]
    for result, allocate, output in allocations:
        lines += [
            f"try: {result} = {allocate}()",
            "except RuntimeError as error:",
            f"    raise home.allocation_error(plan.outputs[{output}], error) from None",
        ]
    listed = ", ".join(arguments)
    lines.append(f"launch({listed})" if by_address else f"launch(({listed}), attributes)")
    several = f"tuple.__new__(plan.op.result_type, ({', '.join(results)}))"
    lines.append(f"return {several if len(results) > 1 else results[0]}")
    return evaluate(
        f"def function(launch, plan, home, {', '.join(f'f{i}' for i in range(helpers))}):\n"
        "    def run(operands, attributes):\n"
        + "".join(f"        {line}\n" for line in lines)
        + "    return run"
    )


def _signature(plan: Plan) -> Signature:
    """A float attribute is left out, since another call of this signature may give another."""
    op = plan.op
    pairs = zip(op.attributes, plan.attributes, strict=True)
    attributes = {attribute.name: value for attribute, value in pairs if not attribute.is_float}
    inputs = dict(zip(op.inputs, plan.inputs, strict=True))
    return Signature(get_backend(plan.kernel_device), plan.dtype, inputs, attributes, plan.outputs)


def bare(plan: Plan) -> Plan:
    """The plan of the kernel alone, without the conversions around it."""
    return replace(plan, inputs=plan.kernel_inputs, outputs=plan.kernel_outputs, is_buffered=False)


def _with_conversions(plan: Plan) -> Run:
    kernel, count = BoundCall(bare(plan)).on_buffers(), len(plan.inputs)
    before = [
        (i, converter(given, handed))
        for i, (given, handed) in enumerate(zip(plan.inputs, plan.kernel_inputs, strict=True))
        if given and handed and given != handed
    ]
    after = [
        (i, BUFFERS.allocator(written), copier(written, result))
        for i, (written, result) in enumerate(
            zip(plan.kernel_outputs, plan.outputs, strict=True), count
        )
        if written and result and (written != result or plan.is_buffered)
    ]

    def run(buffers: Sequence[Buffer], attributes: Attributes) -> None:
        handed = list(buffers)
        for i, convert in before:
            handed[i] = None if buffers[i] is None else convert(buffers[i])
        for i, allocate, _ in after:
            handed[i] = allocate()
        kernel(handed, attributes)
        for i, _, copy in after:
            copy(handed[i], buffers[i])

    return run

"""What a call would do, and why."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from minphi.core.kernel import Kernel, KernelRecord, PlannedKernel, live
from minphi.core.keys import KernelKey, Layout
from minphi.core.meta import TensorMeta
from minphi.core.op import Array
from minphi.core.selection import Selection
from minphi.core.text import table
from minphi.dispatch.arguments import Call, checked_call
from minphi.dispatch.fallback import current_policy
from minphi.dispatch.inplace import check_fit, check_targets, writes_directly
from minphi.dispatch.libraries import metas_of
from minphi.dispatch.prepare import CheckedCall, Metas, Plan, check_call, plan_call
from minphi.eager.by_name import bind_arguments, op_named
from minphi.eager.spec import with_stand_ins

_KINDS = ("formula", "ptx", "asm")


@dataclass(frozen=True)
class Explanation:
    key: KernelKey  # the call's
    kernel: KernelRecord | None  # None if the call would raise KernelNotFoundError
    fallback: bool
    text: str
    _plan: Plan | None = field(default=None, compare=False)

    def code(self, kind: str = "formula") -> str:
        """The chosen kernel as a "formula", or compiled for this call, as "ptx" or "asm"."""
        if kind not in _KINDS:
            raise ValueError(f'code: kind={kind!r} is not valid; use "formula", "ptx" or "asm"')
        if not (plan := self._plan):
            problem = "a copy has none; explain again" if self.kernel else self.text.split("\n")[0]
            raise ValueError(f"code: {problem}")
        code = plan.kernel.load()
        text = code.listing(plan.signature(), kind) if isinstance(code, PlannedKernel) else None
        if text is None:
            raise ValueError(
                f"{plan.op.name}: {plan.kernel.title} is not a formula, so it has no {kind} to "
                f"show; read its source, {plan.kernel.source}"
            )
        return text

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_plan": None}  # which belongs to this process

    def __repr__(self) -> str:
        return self.text


def explain(name: str, /, *args: Array, **attrs: Array) -> Explanation:
    """Takes the arguments of `call`, where a TensorSpec may stand for an array. Runs nothing."""
    given = checked_call(*bind_arguments(*op_named(name), args, attrs))
    check_targets(given := with_stand_ins(given))
    op, metas = given.op, metas_of(given)
    call = check_call(op, metas, given.attributes)
    selection = call.selection
    is_refused = selection.is_fallback and current_policy() == "error"
    plan = plan_call(call, given.options) if selection.kernel and not is_refused else None
    if plan:
        check_fit(given, metas, plan.outputs)

    values = [_tensor(meta) for meta in call.inputs] + list(map(repr, call.attributes))
    sections: dict[str, list[tuple[str, ...]]] = {
        "arguments": list(zip(op.arguments, values, strict=True)),
        "candidates": list(_candidates(call, is_refused)) or [("none",)],
    }
    if note := _unused_tuning(selection):
        sections["tuning"] = [(note,)]
    if plan:
        sections["steps"] = list(_steps(plan, given, metas))
        written = {target.output: metas[target.position] for target in given.targets}
        results = [_tensor(written.get(i, meta)) for i, meta in enumerate(plan.outputs)]
    else:
        results = [f"{r[1]}{list(r[0])}" if r else "None" for r in call.results]
    sections["outputs"] = list(zip(op.outputs, results, strict=True))

    lines = [f"{name} {selection.key}: {_verdict(call, plan)}"]
    lines += [f"{title}:\n{table(rows, indent='  ')}" for title, rows in sections.items()]
    kernel, is_fallback = (plan.kernel.record, selection.is_fallback) if plan else (None, False)
    return Explanation(selection.key, kernel, is_fallback, "\n".join(lines), plan)


def _verdict(call: CheckedCall, plan: Plan | None) -> str:
    if plan is None:
        key = call.selection.key
        refusal = ", and fallback is off" * call.selection.is_fallback
        remedy = f"add one for {key.backend} and {key.dtype} with minphi.register_kernel"
        return f"no kernel{refusal}; {remedy}"
    return f"{'falls back to' if call.selection.is_fallback else 'runs'} {plan.kernel.title}"


def _tensor(meta: TensorMeta | None) -> str:
    return f"{meta} {meta.layout} on {meta.device}" if meta and not meta.is_number else str(meta)


def _candidates(call: CheckedCall, is_refused: bool) -> Iterator[tuple[str, str, str]]:
    """A row for each kernel of the call's dtype. Those for other dtypes share rows."""
    dtype = call.selection.key.dtype
    current, others = live(call.op.kernels), dict[tuple[str, str, str], list[str]]()
    rows = []
    for kernel in call.op.kernels:
        key = kernel.key
        if key.dtype == dtype:
            is_current = kernel in current or kernel is call.selection.kernel
            why = _why(kernel, call, is_refused) if is_current else "lost: overridden"
            rows.append((kernel.title, why, kernel.source))
        elif kernel in current:
            others.setdefault((key.backend, key.layout, kernel.source), []).append(key.dtype)
    yield from sorted(rows, key=lambda row: row[1])
    for (backend, layout, source), dtypes in others.items():
        yield f"({backend}, {layout}, *)", f"lost: only for {' '.join(dtypes)}", source


def _why(kernel: Kernel, call: CheckedCall, is_refused: bool) -> str:
    key, wanted, chosen = kernel.key, call.selection.key, call.selection.kernel
    if kernel is chosen:
        if is_refused:
            return 'lost: fallback is off (the policy is "error")'
        if why := _why_among_several(kernel, call.selection):
            return f"chosen: {why}"
        if call.selection.is_fallback:
            return f"chosen: {wanted.backend} has no kernel for {wanted.dtype}"
        if key.layout == wanted.layout:
            return "chosen: the exact layout"
        is_generic = key.layout in (Layout.ALL_LAYOUT, Layout.STRIDED)
        return "chosen: the generic kernel" if is_generic else "chosen: the only layout left"
    if kernel in call.selection.refused:
        return "lost: its `when` is false"
    if chosen and kernel in call.selection.eligible:
        if chosen.label == call.selection.request.preferred:
            return f"lost: {chosen.label} is preferred"
        if chosen.label == call.selection.request.tuned:
            return f"lost: {chosen.label} won the tuning"
        if kernel in call.selection.reluctant:
            return "lost: its `default_when` is false"
        if key.slot == chosen.key.slot:
            return f"lost: {chosen.label} is newer"
    if key.backend not in (wanted.backend, "CPU"):
        return f"lost: the call is for {wanted.backend}"
    if chosen and chosen.key.backend == wanted.backend != key.backend:
        return f"lost: {wanted.backend} has its own kernel"
    if chosen is None or chosen.key.backend != key.backend:
        return "lost: it needs a rank-4 input"
    return f"lost: {chosen.key.layout} comes first for a {wanted.layout} call"


def _why_among_several(chosen: Kernel, selection: Selection) -> str:
    if chosen.label == selection.request.preferred:
        return "it is preferred"
    if chosen.label == selection.request.tuned:
        return "it won the tuning"
    if chosen in selection.reluctant:
        return "its `default_when` is false, but so is every other's"
    if chosen.name and len(selection.eligible) == 1:
        return "no other can run"
    if any(chosen.conditions):
        return "the newest whose conditions hold"
    return "the newest that can run" * bool(chosen.name)


def _unused_tuning(selection: Selection) -> str:
    name = selection.request.tuned
    named = [kernel for kernel in selection.eligible if kernel.label == name]
    if not name or {*named} & {*live(selection.request.kernels)}:
        return ""
    if named:
        return f"{name} won, but is overridden, so that is ignored"
    if any(kernel.label == name for kernel in selection.refused):
        return f"{name} won, but its `when` is false, so that is ignored"
    return f"{name} won, but is no longer registered, so that is ignored"


def _steps(plan: Plan, call: Call, metas: Metas) -> Iterator[tuple[str, str]]:
    op = plan.op
    conversions = plan.conversions()
    steps = [(c.name, f"{c}, {c.nbytes:,} bytes" if c.nbytes else str(c)) for c in conversions]
    yield from (step for step in steps if step[0] in op.inputs)
    for name, meta in zip(op.inputs, plan.kernel_inputs, strict=True):
        is_cast = name not in plan.unread and name not in plan.call.integers
        if (
            meta
            and not meta.is_number
            and is_cast
            and plan.kernel.is_elementwise
            and meta.dtype != plan.dtype
        ):
            yield name, f"cast {meta.dtype} -> {plan.dtype} inside the kernel, with no copy"
    yield "kernel", f"run on {plan.kernel_device}"
    yield from (step for step in steps if step[0] in op.outputs)
    if not writes_directly(plan, call.targets, metas):
        yield from ((op.outputs[t.output], f"copy into {t.name}") for t in call.targets)

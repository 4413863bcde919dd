"""The registry: the op that holds each name."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from minphi.core.derived import derived_gradient, descendants, fill_gradients
from minphi.core.errors import UnknownOpError, suggest
from minphi.core.kernel import Kernel, stacked
from minphi.core.keys import KernelKey
from minphi.core.locks import module_lock
from minphi.core.op import Op, invalidate_every_op, link
from minphi.core.released import is_reserved_key


class Factory(Mapping[str, Mapping[KernelKey, Kernel]]):
    """Op name -> KernelKey -> kernel. Read it as a mapping; change it by `register_kernel`."""

    def __init__(self) -> None:
        self._ops: dict[str, Op] = {}  # replaced whole, so readers need no lock
        # The last op to lose each name. An unchanged definition brings it back.
        self._retired: dict[str, Op] = {}
        self.built_in: dict[str, Op] = {}  # also those whose names users have taken
        self._lock = module_lock()

    def __getitem__(self, name: str) -> Mapping[KernelKey, Kernel]:
        if name not in self._ops:
            raise KeyError(f"unknown op {name!r}; {suggest(str(name), self._ops)}")
        return self._ops[name].kernel_table

    def __contains__(self, name: object) -> bool:
        return name in self._ops

    def __iter__(self) -> Iterator[str]:
        return iter(self._ops)

    def __len__(self) -> int:
        return len(self._ops)

    def __repr__(self) -> str:
        return f"<KernelFactory: {len(self)} ops, {sum(map(len, self.values()))} kernels>"

    def op(self, name: str) -> Op:
        if op := self._ops.get(name) or next(self.known_as(name), None):
            return op
        raise UnknownOpError(f"unknown op {name!r}; {suggest(str(name), self._ops)}")

    def known_as(self, name: str) -> Iterator[Op]:
        """The name's holder, a built-in op that has yielded it, and derived ops of that name."""
        yield from dict.fromkeys(filter(None, (self._ops.get(name), self.built_in.get(name))))
        if isinstance(name, str) and name.endswith("_grad"):
            forward = list(self.known_as(name.removesuffix("_grad")))
            for op in forward:
                if not (derived := derived_gradient(op)):
                    return  # or a built-in's gradient would pass for that of the name's holder
                yield derived

    def ops(self) -> Iterable[Op]:
        return self._ops.values()

    def every_op(self) -> list[Op]:
        """With those that hold no name."""
        named = dict.fromkeys([*self._ops.values(), *self.built_in.values()])
        return [*named, *[derived for op in named for derived in descendants(op)]]

    def define_built_in(self, ops: Sequence[Op], kernels: Iterable[Kernel]) -> None:
        marked = [k if is_reserved_key(k.op, k.key) else replace(k, yields=True) for k in kernels]
        self.built_in = {op.name: op for op in self.define(ops, marked, whole_files=False)}

    def define(self, ops: Sequence[Op], kernels: Iterable[Kernel], whole_files: bool) -> list[Op]:
        """Adds all of the ops with their kernels, or none, and returns the ops that now stand.

        A definition with the identity of the name's last one is that same op. Any other retires
        the older op and its gradients, as it does the rest of its file if `whole_files`.
        """
        by_name = {op.name: op for op in ops}
        for kernel in kernels:
            by_name[kernel.op].kernels += (kernel,)
        files = {op.origin.source for op in ops if whole_files}
        with self._lock:
            for op in ops:
                self.check_name(op)
            gone = {op for op in self.ops() if op.name in by_name or op.origin.source in files}
            gone -= {*self.built_in.values()}
            while gradients := {op for op in self.ops() if op.forward_op in gone} - gone:
                gone |= gradients
            revisions = {op.revision for op in self.ops()}
            standing = list(map(self._merged, ops))
            link(standing)
            for op in standing:
                if any(one.revision not in revisions for one in (op, *op.gradient_ops)):
                    fill_gradients(op)
            for op in gone.difference(standing):
                op.retirement = "dropped when its forward op or its file was defined again"
                if newer := by_name.get(op.name):
                    op.retirement = f"redefined as {op.name}({', '.join(newer.arguments)})"
                op.revise()
                self._retired[op.name] = op
            kept = {op.name: op for op in self.ops() if op not in gone}
            self._ops = self.built_in | kept | {op.name: op for op in standing}
        return standing

    def publish(self, ops: Iterable[Op]) -> None:
        """Gives users' ops their names. The former holders stay callable by their functions."""
        with self._lock:
            self._ops = self._ops | {op.name: op for op in ops if not op.yields}

    def add(self, op: Op, kernels: Iterable[Kernel], override: bool = False) -> None:
        """Registers all of the kernels or none."""
        with self._lock:
            self.set_kernels(op, stacked(op.kernels, tuple(kernels), override))

    def add_formula(self, op: Op, kernels: Iterable[Kernel], override: bool) -> None:
        """They take the place of an earlier formula's, so that a notebook cell can be run again."""
        with self._lock:
            others = [k for k in op.kernels if not k.is_users_formula or k.function is op.formula]
            self.set_kernels(op, stacked(others, tuple(kernels), override))

    def set_kernels(self, op: Op, kernels: tuple[Kernel, ...]) -> None:
        code, saving = op.derivable, (op.saves_only_reads, op.is_filled)
        op.kernels = kernels
        op.invalidate()
        if op.derivable is not code:  # so whatever was derived from it is out of date
            for stale in (op, *descendants(op)):
                stale.revise()
            op.derived = None
            fill_gradients(op)
        if saving != (op.saves_only_reads, op.is_filled):  # calls so far have saved other inputs
            op.revise()
            while op.forward_op and (op.is_derived or op.forward_op.derived):
                (op := op.forward_op).revise()

    def remove(self, is_unwanted: Callable[[Kernel], bool]) -> int:
        """Drops those kernels, and says how many there were."""
        with self._lock:
            removed = 0
            for op in self.every_op():
                kept = tuple(kernel for kernel in op.kernels if not is_unwanted(kernel))
                if len(kept) < len(op.kernels):
                    removed += len(op.kernels) - len(kept)
                    self.set_kernels(op, kept)
            return removed

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        ops, retired = self._ops, dict(self._retired)
        states = {op: dict(vars(op)) for op in (*self.every_op(), *retired.values())}
        try:
            yield
        except BaseException:
            with self._lock:
                self._ops, self._retired = ops, retired
                for op, state in states.items():
                    vars(op).update(state)
                    op.invalidate()
            raise

    def invalidate(self) -> None:
        """Discards every op's bound calls, for a change that any of them may depend on."""
        invalidate_every_op()

    def check_name(self, op: Op) -> None:
        holders = [op.name, *([f"{op.name}_"] if op.inplace else [])]
        if (stem := self._ops.get(op.name.removesuffix("_"))) and stem.inplace:
            holders.append(stem.name)
        for holder in filter(None, map(self._ops.get, holders)):
            if not (holder.yields or op.origin.matches(holder.origin)):
                raise ValueError(
                    f"{op.origin}: {op.name}: the name is taken by {holder.name}, "
                    f"from {holder.origin}; choose another"
                )

    def _merged(self, new: Op) -> Op:
        """`new`, or the older op of its identity, brought up to date."""
        old = self._ops.get(new.name)
        old = self._retired.get(new.name) if old is None or old.yields else old
        if old is None or not old.origin.matches(new.origin) or old.identity() != new.identity():
            return new
        # What `register_kernel` added outlives a reload of the spec, but not a formula's new def.
        is_reload = not (old.retirement or old.formula)
        kept = [replace(k, replaceable=True) for k in old.kernels if is_reload and k.function]
        new.kernels = stacked(tuple(kept), new.kernels, override=False)
        is_unchanged = is_reload and old.entry() == new.entry()
        derived = old.derived if is_unchanged else None
        vars(old).update(vars(new), revision=old.revision, derived=derived)
        if not is_unchanged:
            old.revise()
        return old


KernelFactory = Factory()

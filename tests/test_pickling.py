"""Ops in other processes."""

import copy
import math
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import minphi as mp
from tests.support import AXPY, ROOT, run_python

SETTINGS = type(math)("settings")


def in_a_fresh_process(value, expression, tmp_path):
    (path := tmp_path / "value.pickle").write_bytes(pickle.dumps(value))
    load = f"value = pickle.load(open({str(path)!r}, 'rb'))"
    return run_python(f"import pickle, minphi as mp; {load}; print({expression})")


def define_cube():
    @mp.elementwise
    def cube(x):
        return x * x * x

    cube.gradient(lambda x, out_grad: 3 * cube(x) / x * out_grad)
    return cube


def test_in_one_process_an_op_is_itself(load):
    ops = load(AXPY)
    for op in (mp.lerp, mp.add_, define_cube(), ops.axpy):
        assert pickle.loads(pickle.dumps(op)) is copy.deepcopy(op) is op
    assert pickle.loads(pickle.dumps(ops)).axpy is ops.axpy


def test_a_formula_travels_with_its_gradient(tmp_path):
    printed = in_a_fresh_process(define_cube(), "value(2.0), mp.grad(value)(2.0)", tmp_path)
    assert printed == "8.0 12.0"


def test_a_formula_keeps_the_values_of_its_first_call(tmp_path):
    @mp.elementwise
    def scaled(x):
        return SETTINGS.scale * math.sqrt(x)

    SETTINGS.scale = 5.0
    assert scaled(4.0) == 10
    SETTINGS.scale = 0.0
    assert in_a_fresh_process(scaled, "value(4.0)", tmp_path) == "10.0"


def test_a_spec_travels_with_its_rule_and_kernel_but_without_its_file(load, tmp_path):
    mp.register_infer_meta("Doubled")(lambda ctx, x, y: ((2, *x.shape), ctx.dtype))
    ops = load(AXPY.replace("ElementwiseInferMeta", "Doubled"))

    @mp.register_kernel("axpy", dtypes="float64")
    def axpy(ctx, x, y, alpha, out):
        out[...] = alpha * x + y if alpha else ops.axpy(x, y)

    (tmp_path / "my.yaml").unlink()
    assert in_a_fresh_process(ops, "value.axpy([1.0], [2.0], alpha=0).tolist()", tmp_path) == (
        "[[3.0], [3.0]]"
    )


def test_a_pool_follows_redefinitions():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for offset in (1.0, 2.0):

            @mp.elementwise
            def shift(x):
                return x + offset  # noqa: B023

            assert pool.submit(shift, np.zeros(1)).result() == offset


def test_a_main_process_keeps_its_own_definition():
    old = pickle.dumps(define_cube())

    @mp.elementwise
    def cube(x):
        return 0.0

    assert pickle.loads(old)(2.0) == 0


def test_a_name_that_another_file_holds_is_refused(load):
    with pytest.raises(InterruptedError), mp.KernelFactory.undone_on_error():
        pickled = pickle.dumps(load(AXPY).axpy)
        raise InterruptedError
    load(AXPY, "other.yaml")
    with pytest.raises(ValueError, match=r"axpy: the pickled op is from .*my\.yaml"):
        pickle.loads(pickled)


def test_a_kernel_that_cannot_travel_names_its_op(load):
    ops, lock = load(AXPY), threading.Lock()
    mp.register_kernel("axpy", dtypes="float32")(lambda ctx, x, y, alpha, out: lock.locked())
    with pytest.raises(pickle.PicklingError, match=r"axpy: .*top level of a module"):
        pickle.dumps(ops.axpy)


def test_a_format_1_pickle():
    ops = pickle.loads((ROOT / "tests/data/ops_format_1.pickle").read_bytes())
    assert ops.stored_axpy(np.ones(2), np.ones(2), alpha=3.0).tolist() == [4, 4]


def stored_axpy(ctx, x, y, alpha, out):
    """The stored pickle names this kernel."""
    out[...] = alpha * x + y


def test_two_pickles_of_one_name_each_keep_their_meaning(tmp_path):
    pickles = []
    for factor in (2.0, 3.0):

        @mp.elementwise
        def scale(x):
            return factor * x  # noqa: B023

        pickles.append(pickle.dumps(scale))
    expression = "[float(op(1.0)) for op in list(map(pickle.loads, value))]"
    assert in_a_fresh_process(pickles, expression, tmp_path) == "[2.0, 3.0]"

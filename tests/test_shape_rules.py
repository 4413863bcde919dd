"""The shape rules that have phi's names."""

import re

import numpy as np
import pytest

import minphi as mp
from minphi.infermeta.table import DEFAULT_RULES
from tests.support import ROOT

TYPES = {bool: "bool", int: "int", float: "float", list: "int[]", str: "DataType"}


def results(load, rule, arguments, count):
    """A tensor is written as its NumPy type and shape, as in f4[2,3]."""
    declared, values = [], []
    for i, value in enumerate(arguments):
        if match := isinstance(value, str) and re.fullmatch(r"(\w+)\[(.*)]", value):
            declared.append(f"Tensor a{i}")
            values.append(np.ones([int(n) for n in match[2].split(",") if n], match[1]))
        else:
            declared.append(f"{TYPES[type(value)]} a{i}")
            values.append(value)
    ops = load(f"""
        - op : probe
          args : ({", ".join(declared)})
          output : {", ".join(f"Tensor(r{i})" for i in range(count))}
          infer_meta : {{func : {rule if "InferMeta" in rule else rule + "InferMeta"}}}
    """)
    mp.register_kernel("probe", dtypes=["f2", "f4", "f8", "i2", "i4", "b1"])(lambda *_: None)
    given = ops.probe(*values)
    given = given if count > 1 else [given]
    return " ".join(f"{r.dtype.str[1:]}{list(r.shape)}".replace(" ", "") for r in given)


CASES = [
    ("Row", ["f2[2,3]", "f4[3]"], "f4[2,3]"),  # with no formula to say which results are short
    ("RealAndImag", ["f4[2]"], "f4[2]"),
    ("UnchangedExceptLayout", ["i4[2]"], "i4[2]"),
    ("Isfinite", ["f4[2]"], "b1[2]"),
    ("LogicalNot", ["i4[]"], "b1[]"),
    ("Compare", ["f4[2,1]", "f8[3]"], "b1[2,3]"),
    ("LogicalBinary", ["i4[1]", "i4[3]"], "b1[3]"),
    ("BitwiseShift", ["i4[2,1]", "i4[3]", True], "i4[2,3]"),
    ("ValueCompare", ["f4[3]", "f4[3]"], "b1[3]"),
    ("Atan2", ["i4[3]", "i4[3]"], "f8[3]"),
    ("Where", ["b1[3]", "f4[3]", "f4[3]"], "f4[3]"),
    ("BCELoss", ["f4[3]", "f4[3]"], "f4[3]"),
    ("HuberLoss", ["f4[3,1]", "f4[3,1]", 1.0], "f4[3,1] f4[3,1]"),
    ("Sum", ["i2[2,3]", [1], False], "i8[2]"),
    ("Sum", ["i4[2,3]", [1], "float64", True], "f8[2,1]"),
    ("ReduceIntArrayAxis", ["i4[2,3]", [], True], "i4[1,1]"),
    ("ReduceIntArrayAxisInferMetaBase", ["f4[2,3]", [0], False, True], "f4[]"),
    ("Logsumexp", ["f4[2,3]", [0], False, True], "f4[3]"),
    ("MeanAll", ["f4[2,3]"], "f4[]"),
    ("ArgMinMax", ["f4[2,3]", -1, False, False, "int32"], "i4[2]"),
    ("ArgMinMax", ["f4[2,3]", 0, True, True, "int64"], "i8[1,1]"),
    ("Mode", ["f4[2,3]", 0, True], "f4[1,3] i8[1,3]"),
    ("TopK", ["f4[5,3]", 2, 0, True, True], "f4[2,3] i8[2,3]"),
    ("Argsort", ["f4[3]", -1, False, False], "f4[3] i8[3]"),
    ("CumWithIndices", ["f4[3]", 0, "int32"], "f4[3] i4[3]"),
    ("Softmax", ["f4[]", -1], "f4[]"),
    ("Flip", ["f4[2,3]", [0, -1]], "f4[2,3]"),
    ("UnchangedInferMetaCheckAxis", ["f4[2,3]", 1], "f4[2,3]"),
    ("Roll", ["f4[2,3]", [1, 1], [0, 0]], "f4[2,3]"),
    ("Cum", ["f4[2,3]", -1, True, False, False], "f4[6]"),
    ("CumScalarAxis", ["i4[2,3]", 0, False, False, False], "i4[2,3]"),
    ("IndexSelect", ["f4[2,3]", "i8[5]", -1], "f4[2,5]"),
    ("TakeAlongAxis", ["f4[2,3]", "i8[2,1]", 1], "f4[2,1]"),
    ("LayerNorm", ["f2[2,3,4]", "f2[4]", "f2[4]", 1e-5, 2], "f2[2,3,4] f4[2,3] f4[2,3]"),
    ("Matmul", ["f4[5,1,3,2]", "f4[6,4,3]", True, True], "f4[5,6,2,4]"),
    ("Matmul", ["f4[3]", "f4[5,3,4]", True, False], "f4[5,4]"),
    ("Matmul", ["f4[3]", "f4[3]"], "f4[]"),
    ("Bmm", ["f4[5,2,3]", "f4[5,3,4]"], "f4[5,2,4]"),
    ("BmmGrad", ["f4[5,2,3]", "f4[5,3,4]", "f4[5,2,4]"], "f4[5,2,3] f4[5,3,4]"),
    ("Mv", ["f4[2,3]", "f4[3]"], "f4[2]"),
    ("Dot", ["f4[2,3]", "f4[2,3]"], "f4[2]"),
    ("Tril", ["f4[2,3]", 0], "f4[2,3]"),
    ("Triu", ["b1[2,3]", 0], "b1[2,3]"),
    ("Trace", ["f4[2,3,4]", 0, 0, -1], "f4[3]"),
    ("Transpose", ["f4[2,3,4]", [1, -1, 0]], "f4[3,4,2]"),
    ("TransposeGrad", ["f4[3,4,2]", [1, -1, 0]], "f4[2,3,4]"),
    ("LayerNormGrad", ["f2[2,3]", "f4[3]", "f4[3]"], "f2[2,3] f4[3] f4[3]"),
    ("GeneralQuaternaryGrad", ["f4[2]"] * 3 + ["f8[]"], "f4[2] f4[2] f4[2] f8[]"),
    ("GeneralQuinaryGrad", ["f4[]"] * 4 + ["f4[1]"], "f4[] f4[] f4[] f4[] f4[1]"),
]


@pytest.mark.parametrize(("rule", "arguments", "expected"), CASES)
def test_results(rule, arguments, expected, load):
    assert results(load, rule, arguments, len(expected.split())) == expected


def test_every_rule_has_a_case_and_is_documented():
    page = (ROOT / "docs/spec.md").read_text(encoding="utf-8")
    for name in (name.removesuffix("InferMeta") for name in DEFAULT_RULES):
        assert name in [case[0] for case in CASES] and f"`{name}`" in page


@pytest.mark.parametrize(
    ("rule", "arguments", "count", "message"),
    [
        ("Where", ["f4[3]", "f4[3]", "f4[3]"], 1, "cast it to bool"),
        ("Atan2", ["f4[3]", "f4[1]"], 1, r"a0 \(3,\), a1 \(1,\); broadcast them"),
        ("ArgMinMax", ["f4[0]", 0, False, False, "int64"], 1, "an axis that has elements"),
        ("ArgMinMax", ["f4[3]", 0, False, False, "float32"], 1, "use int32 or int64"),
        ("TopK", ["f4[3]", 4, 0], 2, "k=4 does not fit"),
        ("Flip", ["f4[3]", [0, -1]], 1, "repeats an axis"),
        ("Roll", ["f4[3]", [1, 2], [0]], 1, "one shift for each axis"),
        ("Softmax", ["f4[3]", 1], 1, "axis=1 is out of range"),
        ("IndexSelect", ["f4[3]", "i8[2,2]", 0], 1, "a vector of indices"),
        ("TakeAlongAxis", ["f4[3]", "i8[2,2]", 0], 1, "the same number of axes"),
        ("LayerNorm", ["f4[2,3]", "f4[2]", "f4[3]", 0.1, 1], 3, r"the shape \(3,\)"),
        ("Matmul", ["f4[2,3]", "f4[2,3]"], 1, "as many columns"),
        ("Matmul", ["f4[2,1,1]", "f4[3,1,1]"], 1, "cannot broadcast the batch"),
        ("Bmm", ["f4[1,2,2]", "f4[3,2,2]"], 1, "equally many"),
        ("Trace", ["f4[2,2]", 0, 1, -1], 1, "are one axis"),
        ("Transpose", ["f4[2,3]", [0]], 1, "name each axis once"),
        ("Compare", ["f4[2]", 1], 1, "has a1 as its y; put a required tensor there"),
        ("Softmax", ["f4[2]", "i8[]"], 1, "has a1 as its axis; put an attribute there"),
        ("TopK", ["f4[3]", 1, 0], 1, "does not fit the 1 outputs"),
    ],
)
def test_refusals(rule, arguments, count, message, load):
    with pytest.raises((ValueError, TypeError, IndexError), match=f"probe: .*{message}"):
        results(load, rule, arguments, count)


def test_sum_with_phis_parameters_widens_as_phi_does(load):
    ops = load("""
        - op : total
          args : (Tensor x, IntArray axis = {}, DataType dtype = none, bool keepdim = false)
          output : Tensor
          infer_meta : {func : SumInferMeta}
    """)
    mp.register_kernel("total", dtypes=["b1", "i2", "i4"])(lambda *_: None)
    assert [ops.total(np.ones(2, d)).dtype for d in ("b1", "i2", "i4")] == ["i8", "i2", "i8"]


def test_a_condition_does_not_choose_the_gradients_kernel(load):
    ops = load("""
        - op : pick
          args : (Tensor mask, Tensor a, Tensor b)
          output : Tensor
          infer_meta : {func : WhereInferMeta}
          backward : pick_grad
        - backward_op : pick_grad
          forward : pick
          args : (Tensor mask, Tensor out_grad)
          output : Tensor(a_grad)
          infer_meta : {func : UnchangedInferMeta, param : out_grad}
    """)
    register = mp.register_kernel
    register("pick", dtypes="f8")(lambda ctx, m, a, b, out: np.copyto(out, np.where(m, a, b)))
    register("pick_grad", dtypes="f8")(lambda ctx, m, g, out: np.copyto(out, m * g))
    mask, x = np.array([True, False]), np.ones(2)
    assert mp.grad(lambda a: mp.sum(ops.pick(mask, a, x)))(x).tolist() == [1, 0]


def test_a_users_rule_takes_a_supplied_name(load):
    mp.register_infer_meta("CompareInferMeta")(lambda ctx, x, y, more: ((7,), y.dtype))
    assert results(load, "Compare", ["f4[2]", "i4[3]", 1], 1) == "i4[7]"

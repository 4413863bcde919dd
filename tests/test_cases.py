"""The conformance cases: results from PyTorch in float64, or from the numeric rules."""

import builtins
import json

import numpy as np
import pytest

import minphi as mp
from minphi.core.dtypes import DTYPES
from tests.support import FLOATS, ROOT, assert_same, run, spaced

CASES = [json.loads(line) for line in (ROOT / "tests/data/cases.jsonl").read_text().splitlines()]
every_case = pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])


def decode(value):
    if not isinstance(value, dict):
        return value
    wide = np.float64 if value["dtype"] in FLOATS else np.int64
    return np.array(value["data"], wide).astype(DTYPES[value["dtype"]]).reshape(value["shape"])


def with_negative_nans(array):
    if array.dtype.name not in FLOATS:
        return array
    result = array.copy()
    bits = result.view(f"u{array.itemsize}")
    bits[np.isnan(array)] |= bits.dtype.type(1 << (8 * array.itemsize - 1))
    return result


def check(case, device, transform):
    args = [decode(arg) for arg in case["args"]]
    args = [transform(arg) if isinstance(arg, np.ndarray) else arg for arg in args]
    if "error" in case["expect"]:
        with pytest.raises(getattr(builtins, case["expect"]["error"]), match=case["op"]):
            run(case["op"], device, *args, **case["kwargs"])
        return
    results = run(case["op"], device, *args, **case["kwargs"])
    for got, expected in zip(results, case["expect"], strict=True):
        want = decode(expected)
        if expected["dtype"] not in FLOATS:
            assert_same(got, want)
            continue
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(
            got.astype(np.float64), want.astype(np.float64), case["rtol"], case["atol"]
        )


@every_case
def test_case(case, device):
    for transform in (np.asarray, spaced, with_negative_nans):
        check(case, device, transform)


@every_case
def test_case_by_fallback(case, mock):
    with mp.fallback("allow"):
        for transform in (np.asarray, spaced):
            check(case, "mock", transform)

"""`explain` and `profile`."""

import inspect
import json
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minphi as mp
from minphi.dispatch.observers import profiler
from tests.support import channels_last, random, run_python

F32 = np.ones(4, np.float32)


def test_explain_runs_and_compiles_nothing_and_needs_no_gpu():
    code = """
        import sys, minphi as mp
        x = mp.TensorSpec((1 << 40,), "float16", "gpu")
        print(mp.explain("kthvalue", x, k=2).kernel.backend, {"numba", "cuda"} & set(sys.modules))
    """
    assert run_python(code) == "GPU set()"


def test_explain_shows_why_each_candidate_lost():
    ran = []
    for layout in ("ALL_LAYOUT", "NHWC"):
        mp.register_kernel("add", layout=layout, dtypes="float32", override=True)(
            lambda ctx, x, y, out, layout=layout: ran.append(layout)
        )
    x, y = channels_last(random((2, 3, 4, 5), "float32")), random((1, 3, 4, 5), "float16")
    explanation = mp.explain("add", x, y)
    assert explanation.kernel in mp.list_kernels("add", layout="NHWC") and not ran
    text = " ".join(str(explanation).split())
    for part in (
        "add (CPU, NHWC, float32): runs (CPU, NHWC, float32)",
        "(CPU, NHWC, float32) chosen: the exact layout",
        "(CPU, ALL_LAYOUT, float32) lost: NHWC comes first",
        "(CPU, STRIDED, float32) lost: overridden",
        "(GPU, STRIDED, float32) lost: the call is for CPU",
        "lost: only for float16",
        "y cast float16 -> float32, copy NCHW -> NHWC, 240 bytes",
        "out float32[2, 3, 4, 5] NHWC on cpu",
    ):
        assert part in text
    mp.add(x, y)
    assert ran == ["NHWC"]


def test_explain_a_fallback(mock):
    x = mp.to_tensor(F32, "mock")
    explanation = mp.explain("lerp_", x, F32, 0.5)
    assert (explanation.fallback, explanation.kernel.backend, mock.downloads) == (True, "CPU", 0)
    for part in ("transfer mock -> cpu, 16 bytes", "transfer cpu -> mock", "copy into x"):
        assert part in str(explanation)
    with mp.fallback("error"):
        refused = mp.explain("abs", x)
    assert (refused.kernel, refused.fallback) == (None, False) and "fallback is off" in str(refused)


def test_explain_a_missing_kernel_and_a_bad_call():
    explanation = mp.explain("kthvalue", np.ones((2, 3), bool), 1)
    assert explanation.kernel is None and "int64[2]" in str(explanation)
    with pytest.raises(ValueError, match="k=9 is out of range"):
        mp.explain("kthvalue", F32, 9)


def test_the_profile_counts_calls_fallbacks_and_bytes(mock, tmp_path):
    x = mp.to_tensor(F32, "mock")
    mp.add(F32, F32)
    with mp.fallback("allow"), mp.profile() as p:
        for _ in range(3):
            mp.add(F32, F32)
        line = inspect.currentframe().f_lineno + 1
        x * x
    mp.add(F32, F32)
    rows = [row.split() for row in p.table().splitlines() if row.startswith(("add", "multiply"))]
    assert sorted((row[0], row[4], *row[-2:]) for row in rows[:2]) == [
        ("add", "3", "0", "0"),
        ("multiply", "1", "1", "48"),
    ]
    assert (rows[2][1], rows[2][-1]) == ("mock", f"{__file__}:{line}")

    p.export_chrome_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert [event["cat"] for event in slices] == ["kernel"] * 3 + ["fallback"]
    assert slices[0]["ts"] + slices[0]["dur"] <= slices[1]["ts"]
    with pytest.raises(ValueError, match="cannot write"):
        p.export_chrome_trace(tmp_path / "no" / "trace.json")


def test_the_profile_times_the_kernel():
    mp.register_kernel("abs", dtypes="int8")(lambda ctx, x, out: time.sleep(0.01))
    with mp.profile() as p:
        mp.abs(np.int8(1))
    assert p.events[0].seconds >= 0.01


def test_profiles_nest_see_every_thread_and_leave_nothing_behind():
    with pytest.raises(ZeroDivisionError), mp.profile() as outer:
        with mp.profile() as inner, ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda _: mp.abs(F32), range(5000)))
        mp.add_(F32.copy(), 1)
        raise ZeroDivisionError
    assert (len(inner.events), len(outer.events), outer.events[-1].op) == (5000, 5001, "add_")
    assert not profiler.observer


def test_users_text_stays_on_its_row(mock):
    code = compile("mp.abs(x)", "a\n\x1b[2Jb", "eval")
    with mp.fallback("allow"), mp.profile() as p:
        eval(code, {"mp": mp, "x": mp.to_tensor(F32, "mock")})
    assert p.table().endswith(r"a\n\x1b[2Jb:1")


@pytest.mark.gpu
def test_gpu_work_is_timed_by_events_without_waiting(monkeypatch):
    from minphi.backends.cuda.backend import CudaBackend

    small, large = (mp.to_tensor(np.ones(size, np.float32), "gpu") for size in (4, 1 << 27))
    waits = []
    with mp.profile() as p:
        mp.abs(small), mp.abs(large), mp.abs(small)
        monkeypatch.setattr(CudaBackend, "synchronize", waits.append)
        mp.abs(large), mp.abs(small)
    first, second = p.events[-2:]
    # A gigabyte moves, which no card does in the time of a launch.
    assert first.seconds > 1e-4 and second.start >= first.start + 1e-4 and not waits

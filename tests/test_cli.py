import json
import math
import os
import shlex
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

import minphi as mp
from minphi.bench import compiling, formulas, measure, timing
from minphi.bench.calls import CALLS, measure_call
from minphi.bench.expressions import through_autograd
from minphi.bench.goals import goals
from minphi.bench.jitted import JITTED
from minphi.bench.jobs import JOBS
from minphi.bench.peers import MinphiOnTorch, Peer, Torch, TorchCompile
from minphi.bench.programs import PROGRAMS
from minphi.bench.sweep import sweep
from minphi.bench.workloads import WrongResultError, load_workloads, math_workloads
from tests.support import FLOATS, ROOT

RECORDED = ("built-in", "formula")
MAIN_FORMULAS = "Main formulas: geometric mean against torch"
WORST_FORMULA = "Formulas: worst row against torch"


def small(shape):
    """It broadcasts as before, and a long axis stays odd or even."""
    return tuple(min(size, 32 + size % 2) for size in shape)


@pytest.fixture(autouse=True)
def the_benchmark_is_small(monkeypatch):
    def shrunk(w):
        return replace(w, x=small(w.x), y=small(w.y), z=small(w.z), k=min(w.k, 16))

    rows = list(map(shrunk, load_workloads()))
    programs = [w._replace(shapes=tuple(map(small, w.shapes))) for w in PROGRAMS]
    monkeypatch.setattr("minphi.cli.bench.load_workloads", lambda: rows)
    monkeypatch.setattr("minphi.cli.bench.math_workloads", lambda: math_workloads((100,)))
    monkeypatch.setattr("minphi.cli.bench.PROGRAMS", programs)
    for name, table in {"JOBS": JOBS, "JITTED": JITTED}.items():
        jobs = [w._replace(shapes=tuple(map(small, w.shapes))) for w in table]
        monkeypatch.setattr(f"minphi.cli.bench.{name}", jobs)
    monkeypatch.setattr(measure, "_STREAMING", shrunk(measure._STREAMING))
    monkeypatch.setattr(timing, "_SETTLE_SECONDS", 0)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def bench(request, command, tmp_path):
    """One round of the benchmark: what it prints, and its report."""

    def bench(*arguments):
        options = ["--device", request.param, "--rounds", "1", "--json", tmp_path / "report"]
        return command("bench", *arguments, *options), json.loads(options[-1].read_text())

    return bench


def test_kernels(command):
    records = json.loads(command("kernels", "lerp", "--json"))
    assert records == [vars(record) for record in mp.list_kernels("lerp")]
    table = command("kernels", "--backend", "gpu", "--dtype", "int32")
    assert "kthvalue" in table and "CPU" not in table and "lerp" not in table
    assert "did you mean 'lerp'" in command("kernels", "lrep", status=2)


def test_users_text_is_not_markup(command):
    source = compile("lambda ctx, x, out: None", "[/red] :smile: [bold]", "eval")
    mp.register_kernel("abs", dtypes="int8")(eval(source))
    assert "[/red] :smile: [bold]" in command("kernels", "abs")


def test_info(command):
    assert all(word in command("info") for word in (mp.__version__, "GPU", "compile cache"))


def test_demo(command, device):
    output = command("demo", "--device", device)
    assert f"({device.upper()}, STRIDED, float32)" in output
    assert "All results match" in output


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_bench(where, command, tmp_path):
    rows, path = ["mul-outer-half", "kth-k1", "kth-grad-small", "tiny"], tmp_path / "report.json"
    options = ["--device", where, "--rounds", "1", "--peers", "torch,torch.topk,numpy"]
    table = command("bench", *rows, *options, "--json", str(path))
    report = json.loads(path.read_text())
    assert [row["id"] for row in report["rows"]] == rows
    for row in report["rows"]:
        assert row["id"] in table
        assert ("torch" if where == "gpu" else "numpy") in row["speedup"].keys() | report["skipped"]
        assert not row["failed"]
    assert "all NaN" in report["rows"][1]["stress"]


def test_bench_refuses_to_time_a_wrong_result(command):
    mp.register_kernel("add", dtypes="float32", override=True)(lambda ctx, x, y, out: out.fill(1))
    assert "wrong result" in command("bench", "tiny", "--device", "cpu", "--peers", "", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lerp-flt"], "did you mean 'lerp-flat'"),
        (["--peers", "troch"], "did you mean 'torch'"),
        (["--json", "no/such/report.json"], "cannot write"),
        (["--device", "cpu", "--graph"], "use --device gpu"),
        (["--device", "cpu", "--queued"], "use --device gpu"),
    ],
)
def test_bench_checks_its_arguments_first(arguments, message, command):
    assert message in command("bench", *arguments, status=2)


def test_the_benchmark_has_a_users_copy_of_multiply(command, tmp_path):
    options = ["--device", "cpu", "--rounds", "1", "--peers", "formula"]
    command("bench", "mul-forward-half", "mul-outer-half", *options, "--json", tmp_path / "r")
    rows = json.loads((tmp_path / "r").read_text())["rows"]
    assert [list(row["speedup"]) for row in rows] == [["formula"]] * 2


def test_the_matrix_tells_native_from_fallback_from_missing(command, mock):
    mp.register_kernel("abs", "mock", dtypes="int8")(lambda ctx, x, out: None)
    row = json.loads(command("kernels", "--matrix", "--json"))["MOCK"]["abs"]
    assert [row[dtype] for dtype in ("int8", "int32", "uint8")] == ["native", "fallback", "missing"]
    table = command("kernels", "abs", "--matrix", "--backend", "mock")
    assert " ".join(table.splitlines()[2].split()) == "abs F F F F - N - F F - - - -"


def test_explain(command):
    printed = command("explain", "kthvalue", "--device", "gpu", "float16[2,3,4,5]:NHWC", "k=2")
    assert "kthvalue (GPU, NHWC, float16): runs (GPU, STRIDED, float16)" in printed
    assert "int64[2, 3, 4]" in printed
    assert "no kernel" in command("explain", "lerp", "--dtype", "int8", status=1)
    assert "axis=3 is out of range" in command("explain", "sum", "[2]", "axis=3", status=2)


def test_check_loads_users_ops_and_reports_a_fault(command, tmp_path):
    source = tmp_path / "squares.py"
    source.write_text(
        "import minphi as mp\n@mp.elementwise\ndef square(x): return x * x\n"
        "square.gradient(lambda x, out_grad: x * out_grad)"
    )
    printed = command("check", "square", "[4]", "--backend", "cpu", "--load", source, status=1)
    assert "FAILED" in printed and "finite differences" in printed
    assert "is not a file" in command("check", "--load", "absent.py", status=2)


def test_check_a_whole_backend(command, mock):
    assert "ok      MOCK: copies" in command("check", "--backend", "mock")
    mp.register_kernel("abs", "mock", dtypes="float32")(lambda ctx, x, out: out.fill(1))
    assert "FAILED  abs" in command("check", "--backend", "mock", status=1)
    mock.copy_to_device = lambda pointer, source: None
    assert "have changed" in command("check", "--backend", "mock", status=1)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_benchmark_times_programs(where, command, tmp_path):
    options = ["--device", where, "--rounds", "1", "--peers", "torch", "--json", tmp_path / "r"]
    assert "program-lerp" in command("bench", "program-*", *options)
    rows = json.loads((tmp_path / "r").read_text())["programs"]
    assert [row["wall_us"].keys() >= {"built", "eager"} for row in rows] == [True, True]


def test_the_benchmark_times_lists_and_fused_programs(bench):
    pytest.importorskip("torch")
    assert (len(JOBS[0].shapes), sum(map(math.prod, JOBS[0].shapes))) == (148, 124_439_808)
    printed, report = bench("foreach-*", "fused-*", "--peers", "torch")
    assert [list(row["wall_us"]) for row in report["jobs"]] == [["minphi", "torch"]] * 4
    assert "foreach-adamw against torch" in printed


def test_the_benchmark_times_ops_inside_jit(bench):
    pytest.importorskip("torch"), pytest.importorskip("jax")
    printed, report = bench("jax-*", "--peers", "torch")
    assert [list(row["wall_us"]) for row in report["jobs"]] == [["minphi", "on torch tensors"]] * 2
    assert "jax-rms-norm, over its time on torch tensors" in printed


def test_the_benchmark_checks_and_times_selection(bench):
    printed, report = bench("topk-[ve2]*", "quantile", "median-stack", "--peers", "torch")
    assert [row["failed"] for row in report["rows"]] == [{}] * 5
    assert "all NaN" in printed


def test_the_sweep_is_seeded_and_covers_what_it_should():
    rows = sweep(0)
    assert (len(rows), rows == sweep(0), rows == sweep(1)) == (60, True, False)
    assert {row.dtype for row in rows} == set(FLOATS)
    assert {row.view for row in rows} >= {"misaligned", "channels-last"}
    assert {row.op for row in rows} >= {"divide_grad", "maximum_grad", "elementwise_pow_grad"}
    assert any(isinstance(row.weight, tuple) for row in rows)


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_benchmark_sweeps_times_calls_and_judges_goals(where, command, tmp_path):
    options = ["--device", where, "--rounds", "1", "--peers", "torch", "--json", tmp_path / "r"]
    printed = command("bench", "sweep-1[58]", "sweep-22", "call-lerp", "start-up", *options)
    report = json.loads((tmp_path / "r").read_text())
    assert [row["failed"] for row in report["sweep"]] == [{}] * 3
    assert report["calls"][0]["host_us"]["Tensor"] > 0
    assert "Seconds for the first lerp, cold cache" in printed


def test_a_format_1_report_is_shown_and_drawn(command, tmp_path):
    saved = ROOT / "tests/data/report_format_1.json"
    printed = command("bench", "--report", saved)
    assert all(text in printed for text in ("lerp-flat", "sweep-00", "program-chain", "geometric"))
    (tmp_path / "bad").write_text("{}")
    assert "is not a report" in command("bench", "--report", tmp_path / "bad", status=2)
    pytest.importorskip("matplotlib")
    command("bench", "--report", saved, "--chart", tmp_path / "chart.svg")
    assert "lerp-flat" in "".join(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


def test_rows_are_chosen_from_a_saved_report(command, tmp_path):
    saved, chart = (
        ["bench", "--report", ROOT / "tests/data/report_format_1.json"],
        tmp_path / "c.svg",
    )
    printed = command(*saved, "program-*")
    assert "program-chain" in printed and "lerp-flat" not in printed and "Start-up" not in printed
    assert "did you mean 'lerp-flat'" in command(*saved, "lerp-flt", status=2)
    pytest.importorskip("matplotlib")
    command(*saved, "program-*", "--chart", chart)
    drawn = "".join(ElementTree.parse(chart).getroot().itertext())
    assert "program-chain" in drawn and "lerp-flat" not in drawn
    assert "no ratios to draw" in command(*saved, "call-*", "--chart", chart, status=2)


def test_a_report_with_every_kind_of_host_row_opens_again(bench, command, tmp_path):
    pytest.importorskip("torch")
    printed, report = bench("call-*", "--peers", "torch")
    if "torch" in report["skipped"]:
        pytest.skip(report["skipped"]["torch"])
    kinds = {"Tensor", "torch"} | ({"NumPy"} if report["device"] == "cpu" else set())
    kinds |= {"CuPy"} if report["device"] == "gpu" and find_spec("cupy") else set()
    plain = ["lerp", "lerp-tensor-weight", "new-shape", "new-broadcast"]
    expected = {
        f"call-{name}": kinds for name in (*plain, "new-number", "new-attribute", "conditional")
    }
    expected |= dict.fromkeys(["call-autograd", "call-autograd-chain"], frozenset(RECORDED))
    assert {row["id"]: set(row["ratios"]) for row in report["calls"]} == expected
    assert list(report["calls"][-1]["host_us"]) == [*RECORDED, "Function", "torch.mul"]
    assert all(goal.name in printed for goal in goals(report))
    assert {goal.name.split()[0].rstrip(":") for goal in goals(report)} == set(expected)
    assert command("bench", "--report", tmp_path / "report").strip() in printed


def test_host_rows_without_torch_and_twice_in_a_process(bench):
    for _ in range(2):
        printed, report = bench("call-new-attribute", "call-autograd", "--peers", "")
        assert [row["id"] for row in report["calls"]] == ["call-new-attribute"]
        assert "Skipped call-autograd: it needs the torch peer" in printed


def test_no_column_repeats_a_new_shape_or_number(monkeypatch):
    seen = []

    def lerp(x, y, weight, lerp=mp.lerp):
        seen.append((x.shape, y.shape, weight))
        return lerp(x, y, weight)

    monkeypatch.setattr(mp.api, "lerp", lerp)
    for row in CALLS:
        if row.id in ("call-new-shape", "call-new-broadcast", "call-new-number"):
            measure_call(row, "cpu", None, 1)
    changing = [call for call in seen if call != ((1,), (1,), 0.5)]
    assert len(changing) == len(set(changing)) > 0


def test_a_kernel_that_keeps_its_first_number_is_not_timed():
    def stale(ctx, x, y, weight, out):
        out[...] = x + first.setdefault("weight", float(weight)) * (y - x)

    first = {}
    mp.register_kernel("lerp", dtypes="float32", override=True)(stale)
    with pytest.raises(WrongResultError):
        measure_call(next(row for row in CALLS if row.id == "call-new-number"), "cpu", None, 1)


def test_transposed_adds_are_judged_against_the_same_layout(bench):
    pytest.importorskip("torch")
    printed, report = bench("add-transposed*", "--peers", "torch,torch.contiguous")
    if "torch" in report["skipped"]:
        pytest.skip(report["skipped"]["torch"])
    peers = [list(row["speedup"]) for row in report["rows"]]
    assert peers == [["torch", "torch.contiguous"], ["torch"]]
    assert "add-transposed against torch.contiguous" in printed
    assert "add-transposed-order-k against torch" in printed


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--graph"], ["--queued"]])
def test_the_gpu_is_timed_by_graph_replay_unless_queued(flags, command):
    options = ["--device", "gpu", "--rounds", "1", "--peers", "", *flags]
    printed = command("bench", "tiny", "math-*", *options)
    assert ("queued launches" if "--queued" in flags else "graph replay") in printed
    assert "Skipped math-*: these rows are for the CPU" in printed


def test_a_peer_that_cannot_be_captured_names_the_remedy():
    with pytest.raises(RuntimeError, match="time it with --queued"):
        Peer("gpu").use_stream(0)


@pytest.fixture
def torch_peer(bench):
    pytest.importorskip("torch")
    if reason := bench("tiny", "--peers", "torch")[1]["skipped"].get("torch"):
        pytest.skip(reason)


def test_formula_rows_run_beside_torch_and_its_compiler_alone(bench, torch_peer, monkeypatch):
    def traced(self, function):  # all of torch.compile but its slow code generation
        self.xp.compiler.reset()
        return self.xp.compile(function, dynamic=False, fullgraph=True, backend="eager")

    monkeypatch.setattr(TorchCompile, "compiled", traced)
    printed, report = bench("formula-*", "--peers", "torch,torch.compile,numpy,formula")
    targets = {"formula-swiglu": 0.98}
    for name in ("bias-gelu", "snake", "modulate", "modulate-mixed"):
        targets[f"formula-{name}"] = 1.1
    targets |= {f"formula-{name}": 0.95 for name in ("mish", "geglu", "huber", "prelu")}
    ran = {row["id"]: (list(row["speedup"]), row["failed"]) for row in report["rows"]}
    assert ran == {name: (["torch", "torch.compile"], {}) for name in targets}
    if report["device"] == "gpu":
        expected = {f"{name} against torch.compile": target for name, target in targets.items()}
    else:
        expected = {MAIN_FORMULAS: 2, WORST_FORMULA: 1}
    assert {goal.name: goal.target for goal in goals(report)} == expected
    assert all(name in printed for name in expected)


def test_row_formulas_have_their_goals(bench, torch_peer):
    printed, report = bench("row-*", "--peers", "torch")
    assert [(list(row["speedup"]), row["failed"]) for row in report["rows"]] == [
        (["torch"], {})
    ] * 8
    if report["device"] == "cpu":
        assert [goal.target for goal in goals(report)] == [1.3, 0.9]
        assert "Row formulas: worst row against torch" in printed


def test_formula_rows_are_skipped_without_torch(bench):
    printed, report = bench("formula-mish", "--peers", "")
    assert not report["rows"]
    assert "Skipped formula-mish: it needs the torch or torch.compile peer" in printed


def test_liger_runs_on_the_gpu_alone(bench, torch_peer):
    _, report = bench("formula-swiglu", "formula-mish", "tiny", "--peers", "torch,liger")
    runs = report["device"] == "gpu" and find_spec("liger_kernel") is not None
    assert ["liger" in row["speedup"] for row in report["rows"]] == [runs, False, False]
    assert ("liger" in report["skipped"]) != runs


def test_a_step_through_autograd_leaves_no_graph_behind():
    torch = pytest.importorskip("torch")
    x, y, out_grad = torch.tensor([1.0, 2.0]), torch.tensor([3.0]), torch.tensor([1.0, 10.0])
    results = through_autograd(torch, lambda x, y: (x * y,))(x, y, out_grad)
    assert [result.tolist() for result in results] == [[3, 6], [3, 30], [21]]
    assert not any(tensor.requires_grad for tensor in (x, y, *results))


def test_only_formula_rows_are_smaller_on_the_cpu():
    rows = {w.id: w for w in load_workloads()}
    cut = {name: w.sized_for("cpu") for name, w in rows.items() if w.sized_for("cpu") != w}
    assert set(cut) == {name for name in rows if name.startswith(("formula", "row"))}
    assert {w.dtype for w in cut.values()} == {"float32"}
    mixed, snake = cut["formula-modulate-mixed"], cut["formula-snake"]
    assert (mixed.x, mixed.y, mixed.z) == ((2, 1024, 1152), (2, 1, 1152), (1152,))
    assert (snake.x, snake.y) == ((1, 512, 4096), (1, 512, 1))
    assert all(w.sized_for("gpu") == w for w in rows.values())


def test_formula_goals_in_a_saved_report(command, tmp_path):
    def shown(device):
        (tmp_path / "saved").write_text(json.dumps(report | {"device": device}))
        return " ".join(command("bench", "--report", tmp_path / "saved").split())

    report = json.loads((ROOT / "tests/data/report_format_1.json").read_text())
    row = {k: v for k, v in report["rows"][0].items() if k not in ("launches", "extra_bytes")}
    row["targets"] = {"torch": None, "best_torch": None}
    report["rows"] = [
        row | {"id": f"formula-{name}", "op": name, "speedup": {"torch": ratio, "torch.compile": 1}}
        for name, ratio in {"swiglu": 2, "snake": 8, "mish": 0.5}.items()
    ]
    report["rows"][0]["targets"] = row["targets"] | {"torch.compile": 0.98}
    assert f"{MAIN_FORMULAS} 4 2 met {WORST_FORMULA} 0.5 1 MISSED" in shown("cpu")
    assert "All 3 formula rows: geometric mean against torch 2.00" in shown("cpu")
    assert "formula-swiglu against torch.compile 1 0.98 met" in shown("gpu")
    assert "formula-snake against torch.compile 1 1.1 MISSED" in shown("gpu")  # none stored


def test_a_formula_row_counts_each_array_once_in_each_direction():
    row = next(w for w in load_workloads() if w.id == "formula-modulate-mixed")
    x, y, z = 32 * 1024 * 1152, 32 * 1152, 1152
    assert row.bytes_moved == 2 * (5 * x + 3 * y + 3 * z)


@pytest.mark.parametrize("part", ["result", "gradient"])
def test_a_wrong_formula_row_is_not_timed(part, command, monkeypatch):
    def without_a_gradient(x, y, z):
        return (x * (1 + y) + z.detach() + 0 * z,)

    pytest.importorskip("torch")
    if part == "result":
        monkeypatch.setitem(formulas.FORMULAS, "modulate", lambda x, y, z: x * (1 + y) + z + 1)
    else:
        monkeypatch.setattr(MinphiOnTorch, "forward", lambda self, w: without_a_gradient)
    printed = command("bench", "formula-modulate", "--device", "cpu", "--peers", "torch", status=1)
    assert "minphi gave a wrong result on formula-modulate" in printed


def test_math_rows_have_a_goal_for_each_float32_function(command):
    pytest.importorskip("torch")
    options = ["--device", "cpu", "--rounds", "1", "--peers", "torch,numpy", "--json"]
    report, _ = json.JSONDecoder().raw_decode(command("bench", "math-*", *options))
    assert [list(row["speedup"]) for row in report["rows"]] == [["torch"]] * 16
    judged = {goal.name.split()[0] for goal in goals(report) if goal.target == 0.9}
    others = {row["id"] for row in report["rows"]} - judged
    assert others == {"math-gelu", "math-tanh-double", "math-gelu-double"}


def test_odd_and_misaligned_rows(bench):
    _, report = bench("mul-odd-*", "*-misaligned-half", "--peers", "formula")
    assert [list(row["speedup"]) for row in report["rows"]] == [["formula"]] * 4


def test_a_compile_row_leaves_the_cache_alone(bench, torch_peer, command, tmp_path, monkeypatch):
    assert "it needs the torch or torch.compile peer" in bench("compile-*", "--peers", "")[0]
    monkeypatch.setenv("MINPHI_CACHE_DIR", str(tmp_path / "cache"))
    printed, report = bench("compile-arithmetic", "--peers", "torch")
    assert not (tmp_path / "cache").exists()
    (row,) = report["compiles"]
    assert "compile-arithmetic" in printed and list(row["seconds"]) == ["minphi"]

    row["seconds"] = {"minphi": 0.5, "torch.compile": 2.0}
    (tmp_path / "saved").write_text(json.dumps(report))
    shown = " ".join(command("bench", "--report", tmp_path / "saved").split())
    verdict = "8 MISSED" if report["device"] == "cpu" else "3 met"
    assert f"compile-arithmetic against torch.compile 4 {verdict}" in shown


def test_every_compile_sample_is_a_new_formula_and_is_checked(monkeypatch):
    torch, seen = pytest.importorskip("torch"), []
    monkeypatch.setattr(torch, "compile", lambda f, **_: seen.append(f.__code__) or f)
    row = compiling.time_compilers(w := compiling.COMPILES[1], Torch("cpu"), True, 2)
    assert (list(row["seconds"]), len(set(seen))) == (["minphi", "torch.compile"], 3)

    monkeypatch.setattr(torch, "compile", lambda f, **_: lambda x, y: (x + y,))
    row = compiling.time_compilers(w, Torch("cpu"), True, 1)
    assert list(row["seconds"]) == ["minphi"] and "wrong result" in row["failed"]["torch.compile"]
    monkeypatch.setattr(compiling, "define", lambda name, formula: lambda x, y: (x + y,))
    with pytest.raises(WrongResultError, match="minphi gave a wrong result"):
        compiling.time_compilers(w, Torch("cpu"), False, 1)


@pytest.mark.parametrize(
    ("arguments", "redirection", "status"),
    [
        ("kernels", ">&-", 0),
        ("info", "<&- >&- 2>&-", 0),
        ("kernels lrep", "2>&-", 2),
        ("kernels", "1</dev/null", 0),
        ("--help", "", 0),
        ("kernels", "", 0),
        ("kernels lrep", "2>&1", 2),
        ("explain abs 'int8[2]'", "", 1),
        ("kernels abs --json", ">/dev/full", 2),
    ],
)
def test_closed_streams_and_broken_pipes_keep_the_status(arguments, redirection, status):
    if "full" in redirection and not os.path.exists("/dev/full"):
        pytest.skip("no /dev/full")
    unread, pipe = os.pipe()
    os.close(unread)
    line = f"exec {shlex.quote(sys.executable)} -m minphi {arguments} {redirection}"
    done = subprocess.run(line, shell=True, stdout=pipe, stderr=subprocess.PIPE, text=True)
    os.close(pipe)
    assert done.returncode == status
    assert "No space left" in done.stderr if "full" in redirection else not done.stderr

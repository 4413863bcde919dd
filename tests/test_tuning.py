"""`tune`, and the file that stores its choices."""

import json

import numpy as np
import pytest

import minphi as mp
from minphi.core import tuned
from minphi.core.devices import get_backend
from tests.support import ROOT, assert_same, place, random, run_python, spaced

X = np.array([3, -1, 2], np.float32)


@pytest.fixture
def clock(mock, monkeypatch):
    """Kernels for the mock device that say how long they take, so that no test is timed."""
    now = [0.0]
    monkeypatch.setattr(mock, "mark", lambda: now[0])

    def register(name, seconds, compute=np.add, **options):
        @mp.register_kernel("add", "mock", dtypes="float32", name=name, **options)
        def kernel(ctx, x, y, out):
            now[0] += seconds
            compute(x, y, out)

        return kernel

    register("oldest", 3)
    return register


def chosen(x):
    return mp.explain("add", x, x).kernel.name


def test_the_fastest_right_kernel_serves_that_signature_alone(clock):
    clock("quick", 2, default_when=lambda: False), clock("slow", 5)
    clock("wrong", 1, np.subtract, default_when=lambda: False)
    clock("unfit", 1, when=lambda x: x.size > 9)
    x, other = mp.to_tensor(X, "mock"), mp.to_tensor(X[:2], "mock")
    mp.add(x, x)
    report = mp.tune("add", x, x)
    assert (report.winner, report.seconds) == ("quick", {"oldest": 3, "quick": 2, "slow": 5})
    assert "disagrees with oldest" in report.rejected["wrong"] and "unfit" in report.rejected
    assert str(report).splitlines()[2].split() == ["quick", "2,000,000.0", "winner"]
    assert (chosen(x), chosen(other)) == ("quick", "slow")
    assert "chosen: it won the tuning" in repr(mp.explain("add", x, x))
    with mp.profile() as p:
        mp.add(x, x), mp.add_(x, x)
        with mp.prefer(add="oldest"):
            mp.add(x, x)
    assert [event.kernel for event in p.events] == ["quick", "quick", "oldest"]


@pytest.mark.parametrize(
    ("compute", "reason"),
    [
        (lambda x, y, out: np.copyto(out, np.add(x, y, x)), "changes its input x"),
        (lambda x, y, out: None, "unwritten"),
        (lambda x, y, out: 1 / 0, "raises ZeroDivisionError"),
    ],
)
def test_a_faulty_kernel_is_rejected_and_changes_no_input(compute, reason, clock):
    clock("faulty", 1, compute)
    x, y = mp.to_tensor(X, "mock"), mp.to_tensor(X, "mock")
    report = mp.tune("add_", x, y)
    assert report.winner == "oldest" and reason in report.rejected["faulty"]
    assert_same(x, X)


def test_a_faulty_reference_tunes_nothing():
    mp.register_kernel("abs", dtypes="int8")(lambda ctx, x, out: None)
    with pytest.raises(ValueError, match=r"abs: cannot tune, since <lambda> at .*unwritten"):
        mp.tune("abs", X.astype("i1"))
    assert not tuned.entries_for("abs")


@pytest.mark.parametrize("view", [np.asarray, spaced])
def test_the_built_in_algorithms(view, device):
    x = place(view(values := random((2, 20000), "float32")), device)
    report = mp.tune("kthvalue", x, 1)
    on_gpu = {"block", "shared", "extreme"}
    names = {"quickselect", "bracket"} if device == "cpu" else on_gpu
    assert set(report.seconds) == names and min(report.seconds.values()) > 0
    assert mp.explain("kthvalue", x, 1).kernel.name == report.winner
    assert_same(mp.kthvalue(x, 1).values, values.min(1))
    assert_same(x, values)


def test_an_in_place_op_and_out_are_left_alone(device):
    x, out = place(X.copy(), device), place(X.copy(), device)
    assert (
        mp.tune("lerp_", x, 1.0, 0.5).winner == mp.tune("add", x, x, out=out).winner == "built-in"
    )
    assert_same(x, X), assert_same(out, X)


def test_a_tuned_backward_op_serves_torchs_autograd(cuda_or_cpu):
    torch = pytest.importorskip("torch")
    x = torch.randn(5, 3, device=cuda_or_cpu, requires_grad=True)
    y, g = torch.randn(3, device=cuda_or_cpu, requires_grad=True), torch.randn_like(x)
    backend = cuda_or_cpu.replace("cuda", "gpu")
    register = mp.register_kernel(
        "add_grad", backend, dtypes="float32", name="mine", default_when=lambda: False
    )
    register(lambda ctx, *_: ctx.next())
    report = mp.tune("add_grad", x, y, g)
    assert set(report.seconds) == {"built-in", "mine"}
    tuned.add([tuned.Entry("add_grad", report.device, report.signature, "mine")])
    with mp.profile() as p:
        mp.add(x, y).backward(g)
    assert "mine" in [event.kernel for event in p.events]


def test_choices_are_saved_loaded_and_kept_for_other_devices(clock, tmp_path, monkeypatch):
    quick, x, path = (
        clock("quick", 1, default_when=lambda: False),
        mp.to_tensor(X, "mock"),
        tmp_path / "t",
    )
    mp.tune("add", x, x), mp.save_tuning(path)
    text = path.read_text()
    for content, name in [(text.replace("MockBackend", "Other"), "oldest"), (text, "quick")]:
        monkeypatch.setattr(tuned, "_table", {})
        path.write_text(content.replace("\n", "\r\n"), encoding="utf-8-sig")
        mp.load_tuning(path), mp.save_tuning(path)
        assert (chosen(x), path.read_text()) == (name, content)
    mp.unregister_kernel(quick)
    assert chosen(x) == "oldest"
    assert "quick won, but is no longer registered" in repr(mp.explain("add", x, x))


def test_a_format_1_file(clock):
    clock("quick", 1, default_when=lambda: False)
    mp.load_tuning(ROOT / "tests/data/tuning_format_1.json")
    x = mp.to_tensor(np.ones((2, 3), "f4"), "mock")
    assert (chosen(x), mp.explain("add", x, 1.0).kernel.name) == ("quick", "quick")
    with mp.fallback("allow"):
        assert (
            mp.explain("kthvalue", mp.TensorSpec([5000], "float32", "mock"), 7).kernel.name
            == "bracket"
        )


GOOD = {"op": "add", "device": "a", "signature": "b", "kernel": "c"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not JSON"),
        (b"\xff\x00\xfe", "is not JSON"),
        (b"[" * 100_000, "is not JSON"),
        (b" " * (17 << 20), "is larger than 16 MB"),
        ([], "is not a tuning file"),
        ({"format": True, "entries": []}, "is not a tuning file"),
        ({"format": 2}, "is in format 2; upgrade minphi"),
        (
            {"format": 1, "entries": [GOOD, GOOD | {"kernel": 3}]},
            "entry 2 has no text for 'kernel'",
        ),
        ({"format": 1, "entries": [GOOD, None]}, "entry 2 has no text for 'op'"),
    ],
    ids=range(9),
)
def test_a_bad_file_changes_nothing(content, message, tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    with pytest.raises(ValueError, match=f"load_tuning: .*tuning.json.*{message}"):
        mp.load_tuning(path)
    assert not tuned.entries_for("add")
    monkeypatch.setenv("MINPHI_TUNING", str(path))
    with pytest.raises(ValueError, match=f"MINPHI_TUNING: .*{message}"):
        mp.explain("abs", X)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    (path := tmp_path / "t.json").write_text("old")
    monkeypatch.setattr(type(path), "replace", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        mp.save_tuning(path)
    assert [one.read_text() for one in tmp_path.iterdir()] == ["old"]
    with pytest.raises(FileNotFoundError, match=r"load_tuning: .*absent.* cannot be read"):
        mp.load_tuning(tmp_path / "absent")


def test_the_command_adds_to_a_file_that_another_process_uses(command, tmp_path, monkeypatch):
    path = tmp_path / "t.json"
    assert "quickselect" in command("tune", "kthvalue", "[2,3000]", "k=5", "-o", path)
    monkeypatch.setattr(tuned, "_table", {})
    command("tune", "kthvalue", "int32[4000]", "5", "-o", path)
    stored = json.loads(path.read_text())
    assert {entry["device"] for entry in stored["entries"]} == {get_backend("cpu").describe()}
    assert len(stored["entries"]) == 2
    path.write_text(path.read_text().replace("quickselect", "bracket"))
    code = "import minphi as mp; x = mp.TensorSpec([4000], 'int32')"
    code += "; print(mp.explain('kthvalue', x, 5).kernel.name)"
    assert run_python(code, MINPHI_TUNING=str(path)) == "bracket"
    assert "no kernel" in command("tune", "kthvalue", "bool[9]", "5", status=2)


def test_tuning_does_not_undo_an_override():
    mp.tune("add", X, X)
    mp.register_kernel("add", dtypes="float32", override=True)(lambda ctx, x, y, out: out.fill(7))
    assert mp.add(X, X)[0] == 7 and "built-in won, but is overridden" in repr(
        mp.explain("add", X, X)
    )
    with pytest.raises(ValueError, match=r"add: no kernel to choose .*disagrees with built-in"):
        mp.tune("add", X, X)


def test_one_huge_element_excuses_no_other():
    @mp.register_kernel("abs", dtypes="float32", name="careless")
    def careless(ctx, x, out):
        out[...] = np.where(x > 9, x, 0)

    assert "careless" in mp.tune("abs", np.array([1e9, 1e-3, 2e-3, 5], "f4")).rejected


def test_of_two_with_one_name_the_checked_one_wins(clock):
    clock("twin", 1), clock("twin", 1, np.subtract, layout="NCHW", default_when=lambda: False)
    x = mp.to_tensor(X, "mock")
    assert mp.tune("add", x, x).winner == "twin"
    assert_same(mp.add(x, x), 2 * X)

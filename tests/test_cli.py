import json

import pytest

import minphi as mp
from minphi.cli.main import main


@pytest.fixture
def command(capsys):
    def command(*arguments, status=0):
        assert main(arguments) == status
        return capsys.readouterr()[status != 0]

    return command


def test_kernels(command):
    records = json.loads(command("kernels", "lerp", "--json"))
    assert records == [vars(record) for record in mp.list_kernels("lerp")]
    table = command("kernels", "--backend", "gpu", "--dtype", "int32")
    assert "kthvalue" in table and "CPU" not in table and "lerp" not in table
    assert "did you mean 'lerp'" in command("kernels", "lrep", status=2)


def test_users_text_is_not_markup(command, register):
    source = compile("lambda ctx, x, out: None", "[/red] :smile: [bold]", "eval")
    register("abs", dtypes="int8")(eval(source))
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


def test_bench_refuses_to_time_a_wrong_result(command, register):
    register("add", dtypes="float32", override=True)(lambda ctx, x, y, out: out.fill(1))
    assert "wrong result" in command("bench", "tiny", "--device", "cpu", "--peers", "", status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lerp-flt"], "did you mean 'lerp-flat'"),
        (["--peers", "troch"], "did you mean 'torch'"),
        (["--json", "no/such/report.json"], "cannot write"),
        (["--device", "cpu", "--graph"], "use --device gpu"),
    ],
)
def test_bench_checks_its_arguments_first(arguments, message, command):
    assert message in command("bench", *arguments, status=2)

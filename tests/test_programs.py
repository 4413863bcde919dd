"""`build`: what it plans, and how a program is called."""

import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minphi as mp
from tests.support import assert_same, channels_last, place, random, run_python, spaced

X, Y = random((3, 4), "float32"), random((3, 4), "float32", 1)
ON_GPU = mp.TensorSpec((1 << 20,), "float32", "gpu")


def chain(x, y):
    for _ in range(25):
        x = mp.abs(x) * y
    return x


def ops_of(program):
    return [step.op for step in program.steps]


def test_building_runs_compiles_and_allocates_nothing_and_needs_no_gpu():
    code = """
        import sys, minphi as mp
        huge = mp.TensorSpec((1 << 20, 1 << 20), "float16", "gpu")
        def step(x, y):
            return mp.lerp_(x, mp.grad(lambda x: mp.sum(mp.kthvalue(x * y, 5)[0]))(x), 0.1)
        program = mp.build(step, huge, mp.TensorSpec(1, "float16"))
        print(program, {"numba", "cuda"} & set(sys.modules))
    """
    printed = run_python(code)
    for part in (
        "kthvalue_grad",
        "(GPU, STRIDED, float16)",
        "CUDA graph 1",
        "peak memory",
        "set()",
    ):
        assert part in printed
    assert "CUDA graph 2" not in printed


def test_the_function_is_traced_once_and_kernels_wait_for_the_call():
    events, counter = [], np.zeros(1, np.int8)

    @mp.register_kernel("add", dtypes="int8")
    def add(ctx, x, y, out):
        events.append("kernel")
        np.add(x, y, out=out)

    program = mp.build(lambda: events.append("trace") or mp.add_(counter, 1))
    assert events == ["trace"]
    mp.unregister_kernel(add)  # a program keeps its kernels
    assert (program().tolist(), program().tolist(), counter[0]) == ([1], [2], 2)
    assert events == ["trace", "kernel", "kernel"]


def test_a_missing_kernel_and_a_refused_fallback_show_at_build_time(mock):
    with pytest.raises(mp.KernelNotFoundError, match="divide: no kernel"):
        mp.build(lambda x: x / x, mp.TensorSpec(2, "int32"))
    x = mp.to_tensor(X, "mock")
    with pytest.warns(mp.FallbackWarning):
        program = mp.build(mp.abs, x)
    for call in (lambda: mp.build(mp.abs, x), lambda: program(x)):
        with mp.fallback("error"), pytest.raises(mp.KernelNotFoundError, match="fallback: off"):
            call()


def test_conversions_are_steps_and_dead_steps_are_dropped():
    mp.register_kernel("add", layout="NCHW", dtypes="float32")(
        lambda ctx, x, y, out: np.add(x, y, out=out)
    )
    x, y = channels_last(random((2, 3, 4, 5), "float32")), random((2, 3, 4, 5), "float16")
    program = mp.build(lambda x, y: (mp.abs(x * 2), x + y + y)[1], x, y)
    assert ops_of(program) == ["copy", "cast", "add", "add"]
    assert "NHWC -> NCHW" in str(program)
    assert_same(program(x, y), x + y + y)


def test_consecutive_fallbacks_stay_on_the_host(mock):
    x = mp.to_tensor(X, "mock")
    with mp.fallback("allow"):
        program = mp.build(mp.grad(lambda x: mp.sum(chain(x, x))), x)
        mock.uploads = 0
        program(x)
    assert (mock.downloads, mock.uploads, ops_of(program).count("transfer")) == (1, 1, 2)
    assert "fallback from mock" in str(program)


@pytest.mark.parametrize("size", [16, 1 << 20])
@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_a_chain_reuses_its_buffers(size, where):
    spec = mp.TensorSpec(size, "float32", where)
    assert mp.build(chain, spec, spec).peak_bytes[where] <= 3 * 4 * size


@pytest.mark.parametrize(
    ("backend", "capturable", "note"),
    [
        ("CPU", False, "fallback from gpu, splits"),
        ("GPU", False, "not registered as capturable"),
        ("GPU", True, None),
    ],
)
def test_the_plan_says_what_splits_the_graph(backend, capturable, note):
    mp.register_kernel("abs", backend, dtypes="int8", capturable=capturable)(lambda c, x, out: None)
    with mp.fallback("allow"):
        text = str(mp.build(lambda x: mp.cast(abs(mp.cast(x, "int8")), "float32") * 2, ON_GPU))
    assert text.count("CUDA graph 2") == (2 if note else 0) and (note or "") in text


def test_results_stay_valid_unless_reuse_is_asked_for(device):
    x, y = place(X, device), place(Y, device)
    program = mp.build(lambda x, y: y - x * 2 - x, x, y)
    first, second = program(x, y), program(y, x)
    assert_same(first, Y - X * 2 - X)
    assert_same(second, X - Y * 2 - Y)

    reusing = mp.build(lambda x, y: mp.sum(x, 0) + x * y, x, y, reuse_outputs=True)
    first = reusing(x, y)
    want = np.array(mp.sum(first, 0) + first * y)
    assert_same(reusing(first, y), want)
    assert_same(first, want)


def test_kinds_follow_each_call():
    program = mp.build(
        lambda x, y: {"x": x, "sums": [x + 1, x + y], "tag": "a"}, X, mp.TensorSpec((3, 4), "f4")
    )
    result = program(X, mp.to_tensor(Y))
    assert result["x"] is X and result["tag"] == "a"
    assert list(map(type, result["sums"])) == [np.ndarray, mp.Tensor]


def test_floats_vary_and_other_values_are_fixed(device):
    def f(x, rate, k):
        return mp.divide(mp.kthvalue(x * (1 - rate), k)[0], rate)

    x = place(X, device)
    program = mp.build(f, x, 0.5, 2)
    for rate in (0.5, 0.25, 0.0, -0.0, 3):
        assert_same(program(x, rate, 2), f(x, rate, 2))
    with pytest.raises(ValueError, match="f: k is 3, but was built as the constant 2"):
        program(x, 0.5, 3)


def test_arguments_with_other_strides(device):
    def f(x, y):
        return mp.add_(x, y) * 2

    for built_for, given in ((np.copy, spaced), (spaced, np.copy), (spaced, spaced)):
        program = mp.build(f, place(built_for(X), device), np.broadcast_to(Y[0], Y.shape))
        x = place(given(X), device)
        assert_same(program(x, Y), (X + Y) * 2)
        assert_same(x, X + Y)


def test_captured_arrays_are_live_and_the_functions_own_are_fresh():
    scale, total = np.ones(4, "f4"), np.zeros(8, "f4")

    def f(x):
        own = np.ones((2, 4), "f4")
        row = mp.to_tensor(own[0])
        mp.add_(row, x * scale)
        mp.add_(total[:4], row)
        return own, np.zeros(1)

    program = mp.build(f, X[0])
    first = program(X[0])
    scale *= 2
    first[1][0] = 9
    second = program(X[0])
    assert_same(first[0][0], 1 + X[0])
    assert_same(second[0][0], 1 + 2 * X[0])
    assert_same(total[:4], first[0][0] + second[0][0])
    assert second[1] == 0


def test_overlapping_captured_views_give_the_out_of_place_result():
    base = np.arange(100.0)
    mp.build(lambda: mp.add_(base[1:], base[:-1]))()
    assert_same(base[1:], np.arange(1.0, 199, 2))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (
            (X[:2], Y),
            ValueError,
            r"f: x is float32\[2, 4\] on cpu, but was built as float32\[3, 4\]",
        ),
        ((X, Y.astype("f8")), TypeError, r"y is float64\[3, 4\]"),
        ((X, "text"), TypeError, "y is the str 'text'"),
        ((X,), TypeError, "pass 2, holding x, y"),
        ((X, X), ValueError, "x shares memory"),
        ((np.broadcast_to(X, X.shape), Y), ValueError, "x is updated in place, but cannot be"),
    ],
)
def test_arguments_that_do_not_fit(arguments, error, message):
    def f(x, y):
        return mp.add_(x, y)

    before = X.copy()
    with pytest.raises(error, match=message):
        mp.build(f, X, Y)(*arguments)
    assert_same(X, before)


def test_an_argument_on_another_device(mock):
    with pytest.raises(ValueError, match=r"on mock, but was built as .* on cpu"):
        mp.build(mp.abs, X)(mp.to_tensor(X, "mock"))


@pytest.mark.parametrize(
    "peek",
    [bool, float, np.asarray, lambda x: x > 0, lambda x: 0 < x, lambda x: x.numpy()],  # noqa: SIM300
)
def test_values_cannot_be_read_while_tracing(peek):
    with pytest.raises(TypeError, match=r"build: .*none until the program runs"):
        mp.build(lambda x: peek(mp.sum(x)), X)
    assert_same(mp.abs(X), np.abs(X))


def test_a_program_can_be_traced_again():
    inner = mp.build(lambda x: x * x, X)
    assert_same(mp.build(mp.grad(lambda x: mp.sum(inner(x))), X)(X), 2 * X)


def test_other_threads_stay_eager_and_may_share_a_program(device):
    with ThreadPoolExecutor(4) as pool:
        program = mp.build(lambda x: chain(x, pool.submit(mp.abs, Y).result()), place(X, device))
        inputs = [X * n for n in range(100)]
        for x, got in zip(
            inputs, pool.map(lambda x: program(place(x, device)), inputs), strict=True
        ):
            assert_same(got, chain(x, np.abs(Y)))


def test_the_profile_sees_each_step(mock):
    x = mp.to_tensor(X, "mock")
    with mp.fallback("allow"):
        program = mp.build(lambda x: abs(x) * 2, x)
        with mp.profile() as p:
            program(x)
    assert [(e.op, e.fallback, e.bytes_copied) for e in p.events] == [
        ("transfer", False, 48),
        ("abs", True, 0),
        ("multiply", True, 0),
        ("transfer", False, 48),
    ]
    assert "transfer" in p.table()


def updates_its_own_array(x):
    total = np.zeros(x.shape, "f4")
    mp.add_(total, x)
    return total / 2


def branches_on_an_updated_tensor(x):
    total = mp.to_tensor(np.zeros(1, "f4"))
    mp.add_(total, mp.sum(x))
    return x if total > 0 else -x


def changes_an_operand(x):
    factor = np.ones(4, "f4")
    x = x * factor
    factor += 1
    return x


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (updates_its_own_array, "wrap it with minphi.to_tensor"),
        (branches_on_an_updated_tensor, "reads the values of .* that it updates"),
        (changes_an_operand, "NumPy changed"),
        (lambda x: mp.add(x, np.ones(4, ">f4")), "byte-swapped"),
        (lambda x: types.SimpleNamespace(x=x), "returned a SimpleNamespace"),
    ],
)
def test_what_a_program_could_not_repeat_is_refused(f, message):
    with pytest.raises(TypeError, match=message):
        mp.build(f, X)


def test_a_reused_result_may_pass_through_the_next_call(device):
    state = [place(np.ones(1), device) for _ in range(2)]
    program = mp.build(lambda a, b: (b, a + b), *state, reuse_outputs=True)
    for _ in range(5):
        state = program(*state)
    assert [np.asarray(part).item() for part in state] == [8, 13]


def test_results_keep_their_kind_and_protection():
    locked = np.broadcast_to(np.ones(2), (2,))
    tensor, same, product = mp.build(
        lambda x, rate: (mp.to_tensor(x), locked, mp.sum(x) * abs(rate)), X, -2.0
    )(X, -2.0)
    assert (type(tensor), same.flags.writeable, product.dtype) == (mp.Tensor, False, "float32")


def test_a_sparse_view_is_not_staged():
    column = np.zeros((100, 1000), "f4")[:, 0]
    assert "copy" not in ops_of(mp.build(lambda c: c * c + c * 2 + c * 3, column))


def test_a_program_is_freed_at_once_and_building_spoils_no_gradient():
    weights = X.copy()
    _, pullback = mp.vjp(lambda x: x * weights, X)
    program = weakref.ref(mp.build(lambda x: (mp.subtract_(weights, x), x), X))
    assert program() is None
    assert_same(pullback(1.0)[0], X)


def test_a_reused_result_passed_back_with_other_strides():
    x = np.arange(4.0).reshape(2, 2)
    program = mp.build(lambda x: (x * 2, x), x, reuse_outputs=True)
    doubled, same = program(program(x)[0].T)
    assert (doubled.tolist(), same.tolist()) == ((x.T * 4).tolist(), (x.T * 2).tolist())
    program = mp.build(lambda x: mp.add_(x, 1.0) * 2, x, reuse_outputs=True)
    with pytest.raises(ValueError, match="a reused result cannot be updated in place"):
        program(program(x).T)

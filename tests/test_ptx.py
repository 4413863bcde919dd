"""Every family of GPU kernel compiles and assembles, with no GPU."""

import math
import pkgutil
import re

import numpy as np
import pytest

import minphi as mp
from minphi.core.dtypes import DTYPES
from minphi.core.meta import dense_meta
from minphi.kernels.compile.captures import FormulaError
from minphi.kernels.cuda.map import lists, variants
from minphi.kernels.cuda.map.partials import join_rows
from minphi.kernels.cuda.select import schedule as select
from minphi.kernels.plan.rows import plan_rows
from minphi.kernels.select import jobs
from tests.references import ELEMENTWISE
from tests.support import run_python
from tests.test_formula_built_ins import CALLS
from tests.test_formula_ops import FORMULAS
from tests.test_formula_semantics import CLOSE, EXACT, packed
from tests.test_planners import formula_kernel, gradient_loops, loops_of, planned

pytest.importorskip("numba_cuda")
HOPPER, TURING = (9, 0), (7, 5)
KINDS = ["map", "rows", "short rows", "columns"]


def assembled(ptx):
    from minphi.kernels.compile.cuda_toolchain import assemble

    capability = divmod(int(re.search(r"sm_(\d+)", ptx)[1]), 10)
    assert assemble(ptx, capability).startswith(b"\x7fELF") and ".local" not in ptx
    return ptx


def compiled(builder, variant, capability=HOPPER, doubles=False):
    from minphi.kernels.compile import cuda_toolchain as toolchain

    ptx = toolchain.compile_ptx(lambda: pkgutil.resolve_name(builder)(variant), capability)
    assembled(ptx)
    assert doubles or ".f64" not in ptx
    assert not re.search(r"(atom|red)\.\S*\.f(16|32|64)", ptx)
    assert ("griddepcontrol.wait" in ptx) == (capability >= HOPPER)
    return ptx


def elementwise(loop, capability=HOPPER, **changes):
    variant = variants.plan_variant(loop)._replace(**changes)
    builder = "minphi.kernels.cuda.map.loop_code:build"
    return compiled(builder, variant, capability, doubles=loop.body.dtype.name == "float64")


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_every_formula_stays_in_float32(op):
    inputs = dict.fromkeys(["x", "y", "weight", "out_grad"], (64,))
    outputs = [(64,)] * (1 + (op.endswith("_grad") and op not in ("abs_grad", "lerp_weight_grad")))
    (loop,) = loops_of(op.replace("abs", "absolute"), "float32", inputs, outputs)
    assert "st.global.v4" in elementwise(loop)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("y", [(5, 8, 16), (5, 1, 1), (5, 8, 1), (16,)], ids=KINDS)
def test_accesses_are_16_bytes(y, dtype):
    ptx = elementwise(*gradient_loops((5, 8, 16), y, dtype))
    vector = r"v4\.[bfu]32|v2\.[bfu]64"
    if y == (5, 8, 1) and dtype.endswith("16"):  # short rows take four elements at a time
        vector = r"v4\.[bu]16|v2\.[bu]32"
    for access in ("ld", "st"):
        assert re.search(rf"{access}\.global\.({vector})", ptx)


@pytest.mark.parametrize("y", [(3, 5, 64), (5, 1), (3, 5, 1), (3, 1, 64)], ids=KINDS)
@pytest.mark.parametrize("access", [variants.Access.UNALIGNED, variants.Access.SCATTERED])
def test_unaligned_and_64_bit_variants_on_the_oldest_gpu(y, access):
    (loop,) = gradient_loops((3, 5, 64), y, "bfloat16")
    ptx = elementwise(loop, TURING, index_bits=64, access=(access,) * 5)
    assert bool(re.search(r"p ld\.global\.v[24]\.b32", ptx)) == (
        access is variants.Access.UNALIGNED
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("y", [(4096, 1), (1025,)], ids=["rows", "columns"])
def test_odd_rows_keep_their_vectors(y, dtype):
    (loop,) = gradient_loops((4096, 1025), y, dtype)
    ptx = elementwise(join_rows(loop).loop if loop.inner_is_kept else loop)
    assert "ld.global.v4.b32" in ptx and "st.global.v4.b32" in ptx


@pytest.mark.parametrize("capability", [TURING, (12, 0)])
def test_sums_down_columns_and_along_rows_together(capability):
    first, finishing = gradient_loops((9, 1, 1025), (70, 1), "float16")
    assert "shfl.sync.bfly" in elementwise(first, capability)
    assert ".entry" in elementwise(finishing, capability)


@pytest.mark.parametrize("capability", [TURING, HOPPER, (12, 0)])
@pytest.mark.parametrize("y", [(5, 64), (5, 1)], ids=["dense", "strided"])
def test_a_list_reads_its_table_from_the_parameters(y, capability):
    (loop,) = loops_of("lerp", "bfloat16", {"x": (5, 64), "y": y, "weight": ()}, [(5, 64)])
    variant = lists.plan_variant(loop, [True] * 3)
    ptx = compiled(lists.BUILDER, variant, capability)
    assert f"minphi_kernel_param_0[{lists.table_type(variant).itemsize}]" in ptx
    assert lists.table_type(variant).itemsize <= 4096
    assert ("st.global.v4" in ptx) == (y == (5, 64))


def _formula_ptx(function, dtype="float32"):
    meta = dense_meta((64,), DTYPES[dtype], "gpu")
    (loop,) = planned(formula_kernel(function), {"x": meta}, [meta])
    return elementwise(loop)


@pytest.mark.parametrize("name", FORMULAS)
def test_a_users_formula_stays_in_float32(name):
    assert ".f64" not in _formula_ptx(FORMULAS[name])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("group", EXACT | CLOSE)
def test_pythons_arithmetic_compiles(group, dtype):
    formula = packed([text for text, _ in (EXACT | CLOSE)[group]])
    assert ".entry" in _formula_ptx(lambda x: formula(x, x * 3, x), dtype)


@pytest.mark.parametrize("name", CALLS)
def test_a_derived_gradient_stays_in_float32(name):
    op, x = mp.KernelFactory.op(name), mp.TensorSpec((8, 64), "bfloat16", "gpu")
    for explained in (
        mp.explain(name, *[x] * len(op.inputs)),
        mp.explain(f"{name}_grad", *[x] * len(op.inputs + op.outputs)),
    ):
        assert not re.search(r"(add|mul|div|fma)\S*\.f64", assembled(explained.code("ptx")))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "uint64"])
def test_bool_and_integer_operands(dtype):
    x, mask, real = (mp.TensorSpec((8, 64), one, "gpu") for one in (dtype, "bool", "float16"))
    calls = [("where", mask, x, x), ("clip", x, x, None), ("sum", x, 0), ("multiply", real, x)]
    for call in [*calls, ("where_grad", x, real, real, real)]:
        assert ".f64" not in assembled(mp.explain(*call).code("ptx"))


ROWS = {
    "held": ((8192, 4096), -1),
    "several to a warp": ((9999, 128), -1),
    "ragged": ((9999, 385), -1),
    "streamed": ((2048, 50257), -1),
    "in pieces": ((1, 1 << 24), -1),
    "by columns": ((4096, 4096), 0),
}


@pytest.mark.parametrize("layout", ROWS)
def test_row_kernels_keep_their_values_in_registers(layout):
    shape, axis = ROWS[layout]
    x, weight = (mp.TensorSpec(one, "bfloat16", "gpu") for one in (shape, shape[1:]))
    ptx = assembled(mp.explain("softmax_grad", x, x, axis).code("ptx"))
    assert ("ld.global.v4" if axis == -1 else "ld.global.v2") in ptx and ".f64" not in ptx
    summing = assembled(mp.explain("layer_norm_grad", x, weight, weight, x).code("ptx"))
    assert not re.search(r"\b(atom|red)\.", summing)
    assert ("prefetch" in summing) == (layout != "in pieces")


def test_a_long_row_is_read_once_for_its_maximum_and_its_exponentials():
    def loads(formula):
        op, x = mp.rowwise(formula), mp.TensorSpec((2048, 65536), "float32", "gpu")
        return assembled(mp.explain(op.__name__, x).code("ptx")).count("ld.global.v4")

    def shifted(x):
        return mp.row.sum(math.exp(x - mp.row.max(x)))

    def scaled(x):
        return mp.row.sum(math.exp(x / mp.row.max(x)))

    assert loads(scaled) == 2 * loads(shifted) > 0


def test_a_table_is_in_global_memory_since_constant_memory_is_small():
    table = np.arange(300_000.0)
    ptx = _formula_ptx(lambda x: table[int(x)] + table[int(-x)])
    assert len(re.findall(r"\.global .* table_\w+\[1200000\]", ptx)) == 1 and ".const" not in ptx


def test_gpu_kernels_compile_with_the_jit_disabled_and_are_cached(tmp_path):
    code = """
        import sys
        from minphi.kernels.compile.cuda import load_cubin
        load_cubin("minphi.bench.delay_code:build", None, (9, 0))
        print("numba" in sys.modules)
    """
    runs = [run_python(code, NUMBA_DISABLE_JIT=on, MINPHI_CACHE_DIR=str(tmp_path)) for on in "10"]
    assert runs == ["True", "False"]


def test_a_formula_that_the_gpu_cannot_compile_names_its_line():
    with pytest.raises(FormulaError, match="Unknown attribute 'size'") as caught:
        _formula_ptx(lambda x: x.size)
    assert caught.value.place[0] == __file__


def selection_job(kind, dtype, shape, axis=-1, **fields):
    x = dense_meta(shape, DTYPES[dtype], "gpu")
    return jobs.Job(jobs.Variant(kind, x.dtype), plan_rows(axis, x, None, None), **fields)


@pytest.mark.parametrize(
    ("kind", "dtype", "capability"),
    [
        (jobs.TOP, "bfloat16", HOPPER),
        (jobs.TOP, "float64", TURING),
        (jobs.KTH, "uint8", (12, 0)),
        (jobs.QUANTILE, "float32", HOPPER),
        (jobs.PLACES, "float64", (10, 0)),
    ],
)
def test_the_selection_engine(kind, dtype, capability):
    def check(module, variant):
        builder = f"minphi.kernels.cuda.select.{module}_code:build"
        assert ".entry" in compiled(builder, variant, capability, variant.job.has_quantiles)

    fields = {"quantiles": (0.1, 0.5)} if kind in (jobs.QUANTILE, jobs.PLACES) else {"rank": 999}
    longest = select.longest_network(DTYPES[dtype])
    for axis in (0, 1) if kind is not jobs.TOP else ():
        check("network", select.plan_network(selection_job(kind, dtype, (longest,) * 2, axis)))
    check("block", select.plan_block(selection_job(kind, dtype, (999, 2048), **fields), 132))
    for axis in (0, 1) if "rank" in fields else ():
        check(
            "extreme", select.plan_extreme(selection_job(kind, dtype, (99, 99), axis, rank=4), 132)
        )
    job = selection_job(kind, dtype, (1 << 31,), **fields)
    shared = select.plan_shared(job, 132)[0]
    for variant in shared, shared._replace(is_long=False):
        check("shared", variant)
        check("block", select.plan_last(job, variant)._replace(threads=1024))
    if kind is jobs.TOP:
        check("sort", select.plan_last(job, shared))


def test_scatter_gather_and_the_benchmarks_delay():
    for route in (
        jobs.Route(DTYPES["int8"], False, False),
        jobs.Route(DTYPES["float16"], True, True),
    ):
        variant = select.GpuVariant(jobs.Variant(jobs.KTH, route.dtype), 2, False, 256), route
        builder = "minphi.kernels.cuda.select.kernel_code:build_route"
        assert compiled(builder, variant, doubles=route.has_weights).count("st.global") == 1
    assert "globaltimer" in compiled("minphi.bench.delay_code:build", None)

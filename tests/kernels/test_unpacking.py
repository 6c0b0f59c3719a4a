"""Every scheme of quantisation, in the XLA form and in the accelerators' tiles, against `dequantised`."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from specjax.kernels.operands import Experts, Matrix
from specjax.kernels.pallas import checks, unpacking
from specjax.kernels.quantised import Scheme
from specjax.kernels.quantiser import SCHEMES
from specjax.kernels.selection import choose_backend
from specjax.kernels.tpu import tiles
from tests import tiny
from tests.kernels.test_backends import BF16, F32, normal, slow
from tests.kernels.test_tpu import launches, mesh_of, simulated_memory, vmem_of

KNOWN = {
    "int4": SCHEMES[4],
    "int8": SCHEMES[8],
    "awq": Scheme("int4", 128, "float16", has_zeros=True),
    "symmetric": Scheme("int4", 48, "bfloat16"),
    "mxfp4": Scheme("fp4", 32, "float8_e8m0fnu"),
    "fp8 blocks": Scheme("fp8", 128),
    "fp8 rows": Scheme("fp8", 2**20, "bfloat16"),
    "full": None,
}
TRIPLES = ("int4", "int8", "mxfp4"), ("awq", "fp8 rows", "symmetric"), ("fp8 blocks", "full", "awq")


def random_weight(name, shape, dtype, seed=0):
    """Codes, scales and zero points of all sizes, with products of about 1."""
    if not (scheme := KNOWN[name]):
        return (normal(*shape, seed=seed) / shape[-1] ** 0.5).astype(dtype)
    random, shapes = np.random.default_rng(seed), scheme.shapes(shape, dtype)
    weight = jax.tree.map(lambda part: random.uniform(1, 256, part.shape).astype(part.dtype), shapes)
    codes = random.integers(256, size=shapes.codes.shape, dtype=np.uint8)
    weight = replace(weight, codes=np.where(codes & 127 == 127, 0, codes) if scheme.kind == "fp8" else codes)
    size, part = (
        weight.dequantised(shape[-1]).std() * shape[-1] ** 0.5,
        "scales" if shapes.gains is None else "gains",
    )
    values = getattr(weight, part)
    return replace(weight, **{part: (values.astype("f") / size).astype(values.dtype)})


def products(backend, x, weights, residual, axis=None):
    each, live = [Matrix(weight, residual.shape[2], axis) for weight in weights], jnp.ones(x.shape[:2], bool)
    gated = [] if axis == 1 else [backend.gated_linear("silu", x, *each[:2], live).astype(F32)]
    return [*backend.linear(x, each, live), backend.add_linear(residual, x, each[2], live), *gated]


def mixture(backend, x, stacks, chosen):
    experts, shares = Experts(*(Matrix(each, 0) for each in stacks)), jnp.full(chosen.shape, 0.5)
    return [backend.experts("silu", x, experts, chosen, shares, chosen[..., 0] > 0)]


def compare(work, backend, x, weights, widths, *rest):
    wide = [
        each.dequantised(width).astype(each.dtype) if hasattr(each, "codes") else each
        for each, width in zip(weights, widths, strict=True)
    ]
    found = jax.jit(functools.partial(work, backend))(x, weights, *rest)
    expected = jax.jit(functools.partial(work, tiny.backend("xla")))(x, wide, *rest)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        is_rounded = wide[0].dtype == BF16 and (work is mixture or index == 4)
        np.testing.assert_allclose(ours, theirs, atol=abs(theirs).max() * (0.01 if is_rounded else 1e-5))


def check_products(backend, names, dtype, rows, width, outputs, axis=None):
    weights = [random_weight(name, (outputs, width), dtype, i) for i, name in enumerate(names)]
    work = functools.partial(products, axis=axis)
    compare(work, backend, normal(2, rows, width), weights, [width] * 3, normal(2, rows, outputs))


def check_experts(backend, names, dtype, rows, hidden, inner):
    shapes = (6, inner, hidden), (6, inner, hidden), (6, hidden, inner)
    stacks = [
        random_weight(name, shape, dtype, i)
        for i, (name, shape) in enumerate(zip(names, shapes, strict=True))
    ]
    chosen = np.random.default_rng(0).choice([0, 1, 1, 1, 3, 5], (2, rows, 2))
    compare(mixture, backend, normal(2, rows, hidden), stacks, (hidden, hidden, inner), chosen)


@pytest.mark.parametrize("name", [name for name in KNOWN if KNOWN[name]])
def test_every_code_and_scale_unpacks_to_the_very_same_weight(name):
    scheme = KNOWN[name]._replace(group=2)
    weight = random_weight(name, (1, 2), F32)
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    scales = np.geomspace(2.0**-24, 255, 256)[:, None].astype(scheme.scale_dtype)
    zeros = codes.T[:, :1] if scheme.has_zeros else None
    weight = replace(weight, codes=codes, scales=scales, zeros=zeros, scheme=scheme._replace(group=512))
    words = np.stack([codes, codes >> 4], -1).reshape(256, -1) if scheme.bits == 4 else codes
    found = jax.jit(
        lambda w: unpacking.unpacked(
            w, jnp.int32(words), *unpacking.of_groups(unpacking.loadable(w), jnp.asarray)
        )
    )(weight)
    expected = weight.dequantised(words.shape[1])
    np.testing.assert_array_equal(found[np.isfinite(expected)], expected[np.isfinite(expected)])


@pytest.mark.parametrize("name", ["xla", "gpu", "tpu"])
@pytest.mark.parametrize(
    ("names", "dtype"), [(TRIPLES[0], BF16), *(pytest.param(x, F32, marks=slow) for x in TRIPLES[1:])]
)
def test_products_and_experts_on_sizes_that_fill_no_tile_and_no_group(name, names, dtype):
    check_products(tiny.backend(name), names, dtype, 3, 1101, 70)
    check_experts(tiny.backend(name), names, dtype, 21, 135, 70)


@slow
@pytest.mark.parametrize("name", ["gpu", "tpu"])
@settings(max_examples=5)
@given(
    st.tuples(*[st.sampled_from(list(KNOWN))] * 3),
    st.sampled_from([F32, BF16]),
    st.tuples(st.integers(1, 140), st.integers(2, 300) | st.sampled_from([512, 768]), st.integers(2, 1100)),
)
@example(TRIPLES[1], BF16, (140, 2, 1100))
@example(TRIPLES[0], F32, (1, 512, 1))
def test_products_of_any_size(name, names, dtype, sizes):
    check_products(tiny.backend(name), names, dtype, *sizes)


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("name", ["xla", "gpu", "tpu"])
def test_on_a_mesh(name):
    mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("data", "expert", "model"))
    backend, names = replace(tiny.backend(name), mesh=mesh), ("mxfp4", "fp8 rows", "int4")
    for axis in (0, 1):
        check_products(backend, names, F32, 3, 192, 70, axis)
    check_experts(backend, names, F32, 5, 70, 128)
    table, ids = random_weight("int4", (70, 35), BF16), np.array([[0, 34], [35, 69]])
    found = jax.jit(backend.embed, static_argnums=2)(table, ids, 35)
    np.testing.assert_array_equal(found, table.dequantised(35)[ids].astype(BF16))


@slow
@tiny.on_cpu_only
def test_a_tpus_cores_share_no_result_and_use_no_memory_that_was_not_written(capfd):
    with simulated_memory():
        check_experts(tiny.backend("tpu"), TRIPLES[0], BF16, 21, 40, 1100)
    assert "RACE DETECTED" not in capfd.readouterr().out


@slow
@tiny.on_cpu_only
@pytest.mark.parametrize("name", ["gpu", "tpu"])
def test_the_check_passes_every_scheme_and_a_wrong_one_gives_way_alone(name, monkeypatch):
    def without_signs(like, codes, *rest, real=unpacking.unpacked):
        return real(like, codes & 127, *rest)

    monkeypatch.setattr(checks, "checks_of", functools.cache(checks.Checks))
    backend = replace(tiny.backend(name), variant="best")
    check_products(backend, TRIPLES[0], BF16, 3, 192, 20)
    check_experts(backend, ("fp8 rows", "awq", "mxfp4"), BF16, 3, 192, 20)
    assert backend.findings()["passed"] == 4 and not backend.findings()["failed"]
    monkeypatch.setattr(unpacking, "unpacked", without_signs)
    check_products(backend, ["fp8 blocks"] * 3, BF16, 3, 130, 20)
    assert list(backend.findings()["failed"]) == ["bfloat16 quantised matmul"]


@pytest.mark.parametrize(
    ("chip", "names", "tokens", "variant"),
    [
        ("v5e", TRIPLES[0], 1, 0),
        pytest.param("v4", TRIPLES[1], 512, 2, marks=slow),
        pytest.param("v7", ("fp8 blocks", "int8", "int8"), 512, 2, marks=slow),
    ],
)
def test_a_tpus_kernel_lowers_within_vmem(chip, names, tokens, variant):
    mesh, x = mesh_of(chip), jax.ShapeDtypeStruct((1, tokens, 14336), F32)
    backend = replace(choose_backend(mesh), variant=variant)
    matrices = [KNOWN[name].shapes((4096, 14336), BF16) for name in names]
    stacks = [KNOWN[name].shapes((32, 2880, 2880), BF16) for name in names]

    def both(x, matrices, stacks):
        chosen = x[..., :4].astype(jnp.int32)
        return products(backend, x, matrices, x[..., :4096]), mixture(backend, x[..., :2880], stacks, chosen)

    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(both, out_shardings=NamedSharding(mesh, PartitionSpec())).trace(x, matrices, stacks)
        assert "quantised_matmul" in traced.lower(lowering_platforms=("tpu",)).as_text()
    sizes = list(map(vmem_of, launches(traced.jaxpr.jaxpr)))
    assert len(sizes) == 9 and max(sizes) <= 0.75 * tiles.chip(mesh).vmem_capacity_bytes

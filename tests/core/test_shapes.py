"""The shapes in the annotations are true: the loop is traced with jaxtyping's run-time checks on."""

import inspect
import re
import sys
import types

import jax
import jax.numpy as jnp
import pytest
from beartype import beartype
from jaxtyping import TypeCheckError, jaxtyped

import specjax
from specjax.api.loading import Setup
from specjax.core import trees
from specjax.engine.request import idle_rows
from tests import tiny
from tests.api.test_parts import Adds, Counts, Echo, Forgives, Grows

CHECKED = (
    "specjax.core",
    "specjax.drafters",
    "specjax.models",
    "specjax.kernels",
    "specjax.engine.controller",
)


def checked(function):
    """Only annotations with a shape count, as protocols cannot be checked at run time."""
    shaped = {
        name: hint for name, hint in function.__annotations__.items() if re.search(r"Array, '", str(hint))
    }
    if not shaped or not function.__module__.startswith(CHECKED) or function.__name__ == "__init__":
        return None
    twin = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    twin.__annotations__, twin.__kwdefaults__ = shaped, function.__kwdefaults__
    return jaxtyped(twin, typechecker=beartype)


@pytest.fixture(scope="module", autouse=True)
def shape_checks():
    """In place, as an import hook needs a process of its own, and would check JAX's stand-in leaves."""
    modules = [module for name, module in sys.modules.items() if name.startswith(CHECKED)]
    classes = {x for module in modules for x in vars(module).values() if inspect.isclass(x)}
    with pytest.MonkeyPatch.context() as patch:
        for owner in modules + [x for x in classes if x.__module__.startswith(CHECKED)]:
            for name, member in list(vars(owner).items()):
                if inspect.isfunction(member) and (twin := checked(member)):
                    patch.setattr(owner, name, twin)
        yield


def test_the_checks_are_on():
    with pytest.raises(TypeCheckError):
        trees.pick(jnp.zeros((2, 5)), jnp.zeros((3, 1), int))


CASES = {
    "own parts": (Counts(), Adds(), Grows(), Forgives(1)),
    "a head's trees": (tiny.LLAMA, tiny.REFERENCE / "head-plain", "auto", "coupled"),
    "a model's chain": (tiny.REFERENCE / "gpt2", "self", 3, "block"),
    "borrowed layers": (tiny.LLAMA, Echo(), 3, "token"),
}


@pytest.mark.parametrize(
    "case", [*list(CASES)[:2], *(pytest.param(x, marks=pytest.mark.exhaustive) for x in list(CASES)[2:])]
)
def test_the_loop_is_traced_with_the_annotated_shapes(case):
    setup = Setup(**dict(zip(("target", "draft", "gamma", "verifier"), CASES[case], strict=True)), mesh={})
    loop = setup.runner(setup.abstract_models(setup.backend.unpacked)).loop

    def prefill_and_run(params, rows):
        state = loop.prefill(
            params, loop.init(rows), specjax.Span(rows.tokens[:, :7], rows.length, rows.length)
        )
        return loop.run(params, state, jnp.int32(1))[1]

    trace = jax.eval_shape(prefill_and_run, loop.initial_params(), idle_rows(2, 96, loop.target.logit_width))
    assert trace.tokens.shape[1:] == (2, loop.widths(2)[-1] + 1)

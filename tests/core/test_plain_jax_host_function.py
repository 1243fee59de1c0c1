import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from keras_activations.jax import host_function

X = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
MATRIX = np.random.default_rng(1).normal(size=(2, 4))


def numerical_jacobian(function, x, step=1e-6):
    x = x.astype(float)
    nudges = step * np.eye(len(x))
    return np.stack([(function(x + d) - function(x - d)) / (2 * step) for d in nudges], axis=-1)


def test_code_that_needs_a_float_runs_under_jit_and_nested_vmap():
    f = host_function(lambda x: math.erf(float(x)) if float(x) > 0 else 0)
    result = jax.jit(jax.vmap(jax.vmap(f)))(X)
    assert result.dtype == "float32"
    expected = [[max(math.erf(value), 0) for value in row] for row in X]
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_the_function_gets_a_numpy_array_of_its_own():
    def sort_in_place(x):
        assert type(x) is np.ndarray
        x.sort()
        return x

    x = jnp.asarray(X)
    np.testing.assert_array_equal(jax.vmap(host_function(sort_in_place), 1, 1)(x), np.sort(X, 0))
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.jacrev])
def test_a_derivative_serves_both_modes(jacobian):
    f = host_function(np.sinh, derivative=np.cosh)
    result = jax.jit(jax.vmap(jacobian(lambda x: f(x) ** 2)))(X)
    expected = [numerical_jacobian(lambda x: np.sinh(x) ** 2, row) for row in X]
    np.testing.assert_allclose(result, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("fn", "vjp", "result_shape"),
    [
        (np.cumsum, lambda x, g: np.cumsum(g[::-1])[::-1], None),
        (np.linalg.norm, lambda x, g: g * x / np.linalg.norm(x), ()),
        (lambda x: MATRIX @ x**2, lambda x, g: g @ MATRIX * 2 * x, (2,)),
    ],
    ids=["cumsum", "norm", "matrix"],
)
def test_a_vjp_serves_reverse_mode(fn, vjp, result_shape):
    f = host_function(fn, vjp=vjp, result_shape=result_shape)
    result = jax.jit(jax.vmap(jax.jacrev(lambda x: jnp.sin(f(x)))))(X)
    expected = [numerical_jacobian(lambda x: np.sin(fn(x)), row) for row in X]
    np.testing.assert_allclose(result, expected, atol=1e-4)


def test_gradients_pass_through_scan_and_checkpoint():
    f = jax.checkpoint(host_function(math.sin, derivative=math.cos))
    thrice = jax.grad(lambda x: jax.lax.scan(lambda c, _: (f(c), None), x, length=3)[0])
    expected = numerical_jacobian(lambda x: np.sin(np.sin(np.sin(x))), np.array([0.5]))
    assert float(thrice(0.5)) == pytest.approx(expected.item(), rel=1e-5)


def test_bfloat16_is_kept():
    gradient = jax.grad(host_function(math.exp, derivative=math.exp))(jnp.bfloat16(0))
    assert (gradient, gradient.dtype) == (1, "bfloat16")


def test_differentiating_without_a_rule_says_what_to_give():
    with pytest.raises(TypeError, match=r"`erf` runs on the host.*`derivative`.*`vjp`"):
        jax.jit(jax.grad(host_function(math.erf)))(1.0)


@pytest.mark.parametrize("rule", [{"derivative": np.exp}, {"vjp": lambda x, g: g * np.exp(x)}])
def test_a_second_derivative_is_refused(rule):
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.grad(jax.grad(host_function(np.exp, **rule)))(1.0)


def test_no_rule_is_needed_where_no_gradient_flows():
    floor = host_function(math.floor)
    assert jax.grad(jax.jit(lambda x: x * floor(jax.lax.stop_gradient(x))))(2.5) == 2
    argmax = host_function(np.argmax, result_shape=jax.ShapeDtypeStruct((), np.int64))
    gradient = jax.grad(lambda x: x[argmax(x)])(jnp.array([1.0, 5.0, 2.0]))
    np.testing.assert_array_equal(gradient, [0, 1, 0])


@pytest.mark.parametrize(
    ("fn", "x", "message"),
    [
        (np.sum, X, r"`sum` returned float32 of shape \(\), .* \(3, 4\) .*result_shape"),
        (math.sqrt, 2, "returned float64 .* where int32"),
        (lambda x: None, 1.0, "returned object"),
    ],
)
def test_a_result_that_does_not_fit_is_an_error(fn, x, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        host_function(fn)(x).block_until_ready()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"fn": None}, "fn"),
        ({"derivative": 1.0}, "derivative"),
        ({"derivative": np.cos, "vjp": np.multiply}, "vjp"),
        ({"result_shape": 3}, "result_shape"),
        ({"result_shape": (), "derivative": np.cos}, "result_shape"),
    ],
)
def test_bad_arguments_are_refused(arguments, named):
    with pytest.raises(ValueError, match=f"Expected `{named}`"):
        host_function(**{"fn": np.sin, **arguments})(X)

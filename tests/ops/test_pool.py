import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.core.cases import Case, normal
from zoo.core.registry import find
from zoo.templates.windows.arguments import slide
from zoo.tools.verify import check_case


def test_nan_in_a_window_gives_nan():
    assert np.isnan(zoo.max_pool2d(jnp.array([[[1, jnp.nan], [jnp.nan, 2]]]), 2).item())


def test_the_first_of_a_tie_gets_the_gradient():
    gradient = jax.grad(lambda x: zoo.max_pool2d(x.reshape(1, 2, 2), 2).sum())(jnp.array([1.0, 2, 2, 2]))
    assert gradient.tolist() == [0, 1, 0, 0]


def test_a_window_of_only_padding_has_no_winner():
    y, index = zoo.max_pool1d(jnp.ones((1, 2)), 2, padding=1, dilation=3, return_indices=True)
    assert (y.item(), index.item()) == (-np.inf, -1)


@pytest.mark.slow
def test_bfloat16_sums_go_past_256():
    with zoo.config(max_tile=1):
        assert zoo.avg_pool2d(jnp.ones((1, 32, 32), jnp.bfloat16), 32, divisor_override=1).item() == 1024


def test_going_backward_visits_the_same_pairs_of_pixels_as_going_forward():
    def pairs(gather):
        """(tap, result, source)"""
        return {
            (tap, result, source)
            for f, taps in enumerate(gather.phases)
            for i, result in enumerate(range(f, gather.result, len(gather.phases)))
            for tap, shift in taps
            if 0 <= (source := i * gather.stride + shift) < gather.source
        }

    for size, taps, stride, dilation, padding, ceil_mode in itertools.product(
        range(1, 8), range(1, 5), range(1, 5), range(1, 4), range(4), (False, True)
    ):
        if (taps - 1) * dilation < size + 2 * padding:
            path = slide(size, taps, stride, dilation, padding, padding, ceil_mode)
            expected = {(t, o, i) for (o, t), i in np.ndenumerate(path.visited()) if 0 <= i < size}
            assert pairs(path.gather(backward=False)) == expected, path
            assert pairs(backward := path.gather(backward=True)) == {(t, i, o) for t, o, i in expected}, path
            assert all(
                set(np.diff([shift for _, shift in taps])) <= {backward.gap} for taps in backward.phases
            )


X = np.ones((1, 2, 5, 5), np.float32)


@pytest.mark.parametrize("name", ["max_pool2d", "avg_pool2d"])
@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((X[0, 0], 2), ValueError, r"\[batch, channels, height, width\]"),
        ((X.astype(np.int32), 2), TypeError, "astype"),
        ((X, 0), ValueError, "kernel_size must be at least 1"),
        ((X, 2.0), TypeError, "kernel_size must be a whole number"),
        ((X, (2, 2, 2)), ValueError, "each of the 2 spatial axes"),
        ((X, 2, 0), ValueError, "stride must be at least 1"),
        ((X, 3, 1, 2), ValueError, "at most half of kernel_size"),
        ((X, 6), ValueError, "spans 6 elements of an axis that has 5"),
    ],
)
def test_bad_arguments_are_refused(name, args, error, message):
    with pytest.raises(error, match=message):
        getattr(zoo, name)(*args)


def test_a_divisor_of_zero_is_refused():
    with pytest.raises(ValueError, match="divisor_override must not be 0"):
        zoo.avg_pool2d(X, 2, divisor_override=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "option"), [("max_pool2d", "return_indices"), ("avg_pool2d", "count_include_pad")]
)
@settings(derandomize=True, deadline=None, max_examples=6)
@given(data=st.data())
def test_any_shape(name, option, data):
    def pair(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * 2))

    taps = pair(1, 4)
    size = tuple(k + extra for k, extra in zip(taps, pair(0, 9), strict=True))
    padding = tuple(data.draw(st.integers(0, k // 2)) for k in taps)
    options = {"ceil_mode": data.draw(st.booleans()), option: data.draw(st.booleans())}
    case = Case("drawn", normal(*pair(1, 10), *size), taps, pair(1, 4), padding, **options)
    assert check_case(find(name), case).comparisons

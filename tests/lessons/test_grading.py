import jax.numpy as jnp
import pytest

import lessons
from lessons import grading
from lessons.checks import matches
from lessons.grading import Wrong, find, judge
from tests.lessons.answers import attempt


@pytest.fixture
def displayed(monkeypatch):
    shown = []
    monkeypatch.setattr(grading, "display", shown.append)
    return shown


def test_a_pass_says_what_was_checked(capsys, displayed):
    lessons.grade("2.3", lambda: (1024, 128))
    assert capsys.readouterr().out.splitlines() == [
        "Exercise 2.3: passed.",
        "  ✓ holds 5.24 MB on the chip, within the limit of 6 MB",
        "  ✓ moves 151 MB, within the limit of 170 MB",
        "To see your passes, choose File > New > Terminal and run `zoo progress`.",
    ]
    assert displayed == []


def test_wrong_tiles_are_drawn(capsys, displayed):
    def kernel(x_ref, g_ref, out_ref):
        out_ref[...] = x_ref[...]

    lessons.grade("1.1", kernel)
    assert "not right yet" in capsys.readouterr().out
    (picture,) = displayed
    assert picture.axes[0].images[0].get_array().shape == (512, 512)


def test_an_error_points_to_the_learners_line():
    def choose_tile():
        return 1 / 0

    details = judge("2.3", choose_tile).details
    assert details.startswith("ZeroDivisionError")
    assert details.endswith("return 1 / 0")


@pytest.mark.parametrize("answer", [lambda *refs: 1 / 0, lambda x_ref, g_ref, out_ref, **options: 1 / 0])
def test_a_signature_that_fits_is_not_blamed_for_an_error(answer):
    assert judge("1.1", answer).details.startswith("ZeroDivisionError")


def test_a_feature_that_is_not_implemented_is_not_mistaken_for_a_stub():
    def choose_tile():
        raise NotImplementedError("dilation")

    assert judge("2.3", choose_tile).status == "not right yet"


def test_a_narrower_type_does_not_earn_a_looser_tolerance():
    with pytest.raises(Wrong, match="float16, but it should be float32"):
        matches(jnp.sin, [(5,)])(lambda x: jnp.sin(x).astype(jnp.float16))


def test_solution_shows_code_and_reasoning(displayed):
    lessons.solution("1.3")
    assert "def transpose(x):" in displayed[0].data
    assert find("1.3").why in displayed[0].data


@pytest.mark.parametrize(
    ("number", "message"),
    [(1.1, "is a string"), ("one", "is a string"), ("1.9", "has: 1.1, 1.2"), ("99.1", "none")],
)
def test_unknown_exercise(number, message):
    with pytest.raises(ValueError, match=message):
        lessons.solution(number)


def test_an_answer_that_was_already_called():
    with pytest.raises(TypeError, match="without"):
        lessons.grade("2.3", (1024, 128))


@pytest.mark.parametrize(
    ("number", "old", "new", "told"),
    [
        ("12.4", "(i == 0) & (j == 0)", "i == 0 & j == 0", "Put each comparison in brackets"),
        ("12.4", "(row < rows) & (column < columns)", "row < rows & column < columns", "in brackets"),
        ("12.4", "(i == 0) & (j == 0)", "i == 0 and j == 0", "join conditions with `&`"),
        ("1.1", "jnp.exp(-g_ref[...])", "g_ref[...].sigmoid()", "`jax.nn.sigmoid(tile)`"),
        ("1.1", "jnp.exp(-g_ref[...])", "g_ref[...].sum(dim=1)", "`dim` is `axis`"),
        ("1.1", "x_ref, g_ref, out_ref", "x, g", "only the kernel's body"),
        ("1.4", "blend(x, y, t)", "blend(x_ref, y_ref, t_ref, out_ref)", "as a kernel's body does"),
        ("1.4", "blend(x, y, t)", "blend(x, y)", "asks for `blend(x, y, t)`, but your function takes (x, y)"),
        ("1.4", "[spec, spec, spec]", "[spec, spec]", "one BlockSpec for each array"),
        ("1.4", "[spec, spec, spec]", "spec", "one BlockSpec for each array"),
        ("1.4", "out_specs=spec", "out_specs=[spec, spec]", "one BlockSpec for each entry"),
        ("1.4", "t_ref, out_ref", "out_ref", "one ref for each input"),
        ("1.4", "t_ref, out_ref", "t_ref, out_ref, total_ref", "one ref for each input"),
    ],
)
def test_a_common_slip_is_explained(number, old, new, told):
    assert old in find(number).source
    assert told in attempt(number, find(number).source.replace(old, new)).details

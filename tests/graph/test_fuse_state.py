"""What a fused function does to its arguments comes out as without `fuse`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.core import FrozenDict

import zoo

try:
    from flax import nnx
except AttributeError as error:  # Flax 0.12.12 and earlier, under JAX 0.12.2
    pytest.skip(f"Flax's NNX cannot be imported with this JAX: {error}", allow_module_level=True)

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(4, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.same_norm, self.same_dropout = self.norm, self.dropout

    def __call__(self, x):
        x = self.dropout(self.norm(nnx.relu(self.linear(x))))
        return self.same_dropout(self.same_norm(x))


def loss(model, x):
    return jnp.mean((model(x) - x) ** 2)


def arrays(tree):
    def plain(x):
        return jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x

    return {jax.tree_util.keystr(path): plain(x) for path, x in jax.tree.leaves_with_path(tree)}


def assert_same(got, expected):
    got, expected = arrays(got), arrays(expected)
    assert got.keys() == expected.keys()
    for name in got:
        np.testing.assert_allclose(got[name], expected[name], rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    "transform",
    [lambda fn: fn, nnx.jit, nnx.value_and_grad, lambda fn: nnx.jit(nnx.value_and_grad(fn))],
    ids=["eager", "jit", "grad", "jit of grad"],
)
def test_batch_statistics_and_dropout_move_on(transform):
    outcomes = []
    for fn in (zoo.fuse(loss), loss):
        model, step = Net(), transform(fn)
        outcomes.append(([step(model, X) for _ in range(3)], nnx.state(model)))
        assert model.same_norm is model.norm
    assert_same(*outcomes)
    assert len({float(jax.tree.leaves(result)[0]) for result in outcomes[0][0]}) == 3
    assert zoo.fuse(loss).report(Net(), X).fused


def test_a_report_changes_nothing():
    model = Net()
    zoo.fuse(loss).report(model, X)
    assert_same(nnx.state(model), nnx.state(Net()))


@pytest.mark.filterwarnings("ignore:Using .Module.sow")
def test_a_model_gains_and_loses_variables_and_changes_its_mode():
    def record(model, x):
        model.sow(nnx.Intermediate, "seen", model(x))
        model.linear.bias = nnx.Param(x[0])
        model.eval()
        if hasattr(model, "same_norm") and len(model.seen.get_value()) == 2:
            del model.same_norm
        return model

    ours, theirs = Net(), Net()
    for _ in range(2):
        assert zoo.fuse(record)(ours, X) is ours
        record(theirs, X)
    assert_same(nnx.state(ours), nnx.state(theirs))
    assert ours.dropout.deterministic and not hasattr(ours, "same_norm")
    assert_same(nnx.jit(lambda model: model.norm(X))(ours), theirs.norm(X))


def test_an_optimizer_inside_the_function():
    def step(model, optimizer, x):
        optimizer.update(model, nnx.grad(loss)(model, x))

    states = []
    for fn in (zoo.fuse(step), step):
        model = Net()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
        for _ in range(2):
            fn(model, optimizer, X)
        states.append(nnx.state((model, optimizer)))
    assert_same(*states)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Average:
    value: jax.Array


def test_dicts_lists_and_dataclasses():
    def step(state, average, *, log):
        state["inner"]["total"] += state["x"].sum()
        state["last"] = state.pop("x")
        state["x"], state["steps"] = state["last"] * 2, state["steps"] + 1
        average.value = (average.value + state["x"]) / 2
        log.append(state["x"].mean())

    outcomes = []
    for fn in (zoo.fuse(step), step):
        inner, average, log = {"total": jnp.zeros(())}, Average(jnp.zeros(4)), []
        state = {"x": jnp.asarray(X[0]), "inner": inner, "steps": 0}
        average.note = "no part of the pytree"
        for _ in range(3):
            fn(state, average, log=log)
        assert state.pop("steps") == len(log) == 3 and state["inner"] is inner and average.note
        outcomes.append((state, average, log))
    assert_same(*outcomes)


def test_a_cached_call_changes_its_own_arguments():
    traces = []

    @zoo.fuse
    def count(first, second):
        traces.append(None)
        first["n"] += 1
        second["n"] += 10

    a, b, c = ({"n": jnp.zeros(())} for _ in range(3))
    count(a, b)
    count(b, c)
    assert [x["n"] for x in (a, b, c)] == [1, 11, 10] and len(traces) == 1
    count(a, a)
    assert a["n"] == 12


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True)
class Copying:
    """It makes a new list whenever it is flattened or rebuilt."""

    items: list

    def tree_flatten(self):
        return [list(self.items)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(list(children[0]))


def test_frozen_containers_are_left_alone_while_what_they_hold_changes():
    def step(frozen, copying, partial):
        copying.items[0].value += frozen["layer"]["w"] + partial(1)

    average = Average(jnp.ones(()))
    arguments = (
        FrozenDict(layer={"w": jnp.ones(())}),
        Copying([average]),
        jax.tree_util.Partial(jnp.add, X[0, 0] * 0),
    )
    zoo.fuse(step)(*arguments)
    assert average.value == 3 and arguments[1].items[0] is average


def test_state_from_outside_a_jit_is_refused_as_without_fuse():
    model = Net()
    with pytest.raises(Exception, match="different trace level"):
        jax.jit(lambda x: zoo.fuse(loss)(model, x))(X)
    assert_same(nnx.state(model), nnx.state(Net()))

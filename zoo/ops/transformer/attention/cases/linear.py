from typing import Any

import numpy as np

from zoo.core.cases import Case, Cases, Input, exactly, normal, uniform


def _unit(*shape: int) -> Input:
    """Keys of length 1, as the delta rule needs."""

    def draw(rng: np.random.Generator) -> np.ndarray:
        x = rng.standard_normal(shape, np.float32)
        return x / np.linalg.norm(x, axis=-1, keepdims=True)

    return Input(shape, draw)


def _now_and_then(strong: float, *shape: int) -> Input:
    """A mild decay, with a strong one at every seventh token or so."""
    return Input(shape, lambda rng: np.where(rng.random(shape) < 0.15, strong, -0.1 * rng.random(shape)))


def _case(
    name: str,
    shape: tuple[int, int, int, int],
    decay: str | None = None,
    *,
    delta: bool = False,
    state: bool = False,
    values: int | None = None,
    group: int = 1,
    **options: Any,
) -> Case:
    """`shape` is the key's. The `decay` is by "head" or by "feature"."""
    batch, heads, length, width = shape
    values = width if values is None else values
    if decay:
        options["log_decay"] = uniform(*shape[: 3 if decay == "head" else 4], low=-0.3, high=0)
    if delta:
        options.setdefault("beta", uniform(*shape[:3]))
    if state:
        options |= {"initial_state": normal(batch, heads, width, values), "return_state": True}
    key = options.pop("key", _unit(*shape))
    return Case(name, normal(batch, heads * group, length, width), key, normal(*shape[:3], values), **options)


_SMALL, _LONG = (2, 2, 19, 5), (1, 1, 150, 6)

LINEAR = Cases(
    checks=[
        _case("ragged, every option", (1, 1, 11, 5), "head", delta=True, state=True, values=9, group=2),
        _case("plain", _SMALL),
        _case("decay by head", _SMALL, "head", state=True),
        _case("decay by feature", _SMALL, "feature", state=True),
        _case("delta rule", _SMALL, delta=True),
        _case("delta rule, decay by feature", _SMALL, "feature", delta=True, state=True, values=11),
        _case("whole tiles", (1, 2, 16, 8), "head", delta=True, values=16),
        _case("one over a tile", (1, 2, 9, 9), "feature", delta=True),
        _case("shorter than a tile", (1, 2, 5, 3), "feature", delta=True, state=True),
        _case("decoding", (3, 2, 1, 9), "head", delta=True, state=True, group=2),
        _case("decoding, decay by feature", (3, 2, 1, 9), "feature", state=True),
        _case("width 1", (1, 2, 11, 1), "feature", delta=True, state=True),
        _case("three heads to a key", (2, 2, 11, 5), "feature", state=True, group=3),
        _case("scale", _SMALL, "head", scale=-0.7),
        _case("state from nothing", _SMALL, "head", return_state=True),
        _case("no tokens", (1, 2, 0, 5), "head", delta=True, state=True),
        _case("empty batch", (0, 2, 9, 5), "head", state=True),
        _case("no value width", (1, 2, 9, 5), values=0),
        _case("strong decay", _SMALL, delta=True, state=True, log_decay=exactly(np.full(_SMALL[:3], -30.0))),
        _case("strong decay by feature", _SMALL, delta=True, log_decay=exactly(np.full(_SMALL, -30.0))),
        _case("mild decay after strong", _LONG, delta=True, log_decay=_now_and_then(-500, *_LONG[:3])).using(
            max_tile=None
        ),
        _case("mild features after strong", _LONG, log_decay=_now_and_then(-500, *_LONG)).using(
            max_tile=None
        ),
        _case("decay of -inf", _SMALL, delta=True, state=True, log_decay=_now_and_then(-np.inf, *_SMALL[:3])),
        _case("features with a decay of -inf", _SMALL, log_decay=_now_and_then(-np.inf, *_SMALL)),
        _case("growth", _SMALL, log_decay=uniform(*_SMALL, low=-0.1, high=0.2)),
        _case(
            "one key, overwritten again and again",
            (1, 1, 150, 4),
            delta=True,
            key=exactly(np.full((1, 1, 150, 4), 0.5)),
            beta=exactly(np.ones((1, 1, 150))),
        ).using(max_tile=None),
        _case("beta up to 2", _SMALL, delta=True, beta=uniform(*_SMALL[:3], high=2)),
        _case("bfloat16", _SMALL, "head", delta=True, group=2).using(dtype="bfloat16"),
        _case("float16", _SMALL, "feature", values=11).using(dtype="float16"),
        _case("long sum", (1, 1, 2048, 2)).using(dtype="bfloat16", max_tile=None),
        _case("hardware tiles", (1, 1, 130, 20), "head", delta=True, values=129).using(max_tile=128),
        _case("default tiles", (1, 2, 203, 64), "feature", delta=True, state=True).using(max_tile=None),
    ],
    benchmarks=[
        _case("gated delta rule, 8 x 4096 x 128", (1, 8, 4096, 128), "head", delta=True),
        _case("decay by feature, 8 x 4096 x 128", (1, 8, 4096, 128), "feature"),
        _case("decoding, 16 x 32 x 1 x 128", (16, 32, 1, 128), "head", delta=True, state=True),
    ],
    large=[
        _case("65537 tokens, every option", (1, 2, 65537, 128), "feature", delta=True, state=True, group=2),
        _case("wide heads", (1, 4, 2048, 256), "head", delta=True, values=512),
        _case("odd widths", (2, 3, 1000, 96), "head", delta=True, values=192),
    ],
)

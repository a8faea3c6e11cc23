"""Carry a function's arguments into `jax.jit`, and carry back what the function does to them.

A traced function gets copies of its arguments. Some code changes its arguments as it runs: a Flax NNX model
updates its batch statistics and its random state, and anyone may assign to a dict. So after the trace, each
copy is compared with what it was, and every call repeats the changes on the caller's own objects.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from zoo.core.arguments import not_from_torch
from zoo.core.jit import Option
from zoo.core.operands import is_shaped


class _Container(NamedTuple):
    structure: Any  # of one level
    children: tuple[int, ...]  # their places among the objects

    def build(self, objects: Sequence[Any]) -> Any:
        return self.structure.unflatten(objects[n] for n in self.children)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A pytree as a list of objects, each after its children. JAX sees only the arrays.

    Unlike `jax.tree.flatten`, it lists a container once however often it occurs. So a layer that a model
    uses twice is still one layer in the copy.
    """

    arrays: list[Any]
    entries: tuple[Option | _Container | None, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: Any, known: Sequence[Any] = ()) -> tuple["Snapshot", list[Any]]:
        """The snapshot, and its objects in order. Those that are `known` come first, and get no entry."""
        objects, places = list(known), {id(x): n for n, x in enumerate(known)}
        arrays: list[Any] = []
        entries: list[Option | _Container | None] = []

        def add(x: Any) -> int:
            if id(x) in places:
                return places[id(x)]
            if is_shaped(x):
                arrays.append(x)
                entries.append(None)
            elif jax.tree_util.all_leaves([x]):
                not_from_torch(x)
                entries.append(Option(type(x), x))
            else:
                children, structure = jax.tree.flatten(x, is_leaf=lambda y: y is not x)
                entries.append(_Container(structure, tuple(map(add, children))))
                places[id(x)] = len(objects)
            objects.append(x)
            return len(objects) - 1

        add(tree)
        return Snapshot(arrays, tuple(entries)), objects

    def rebuild(self, known: Sequence[Any] = ()) -> list[Any]:
        """Copies of the objects, after those that are `known`. The last is the whole tree."""
        objects, arrays = list(known), iter(self.arrays)
        for entry in self.entries:
            if isinstance(entry, _Container):
                objects.append(entry.build(objects))
            else:
                objects.append(next(arrays) if entry is None else entry.value)
        return objects

    def mutable(self) -> list[type]:
        """The types of the leaves that could change without a change in what they equal."""
        return [x.kind for x in self.entries if isinstance(x, Option) and not _is_value(x.value)]

    def call(self, fn: Callable[..., Any]) -> "Snapshot":
        """Call `fn` on a copy of these (args, kwargs). Gives its result, and the containers it changed."""
        objects = self.rebuild()
        known = set(map(id, objects))

        def contents(x: Any) -> tuple[list[Any], Any]:
            # A class may make new containers whenever it is flattened. Those are looked through.
            return jax.tree.flatten(x, is_leaf=lambda y: y is not x and id(y) in known)

        before = {n: contents(objects[n]) for n, x in enumerate(self.entries) if isinstance(x, _Container)}
        args, kwargs = objects[-1]
        result, changed = fn(*args, **kwargs), {}
        for n, (old_leaves, old_structure) in before.items():
            leaves, structure = contents(objects[n])
            if structure != old_structure or list(map(id, leaves)) != list(map(id, old_leaves)):
                changed[n] = structure.unflatten(leaves)
        return Snapshot.of((result, changed), objects)[0]

    def finish(self, objects: Sequence[Any], outcome: "Snapshot") -> Any:
        """Repeat the changes from `call` on the objects of this snapshot, and give the result."""
        result, changed = outcome.rebuild(objects)[-1]
        for n, after in changed.items():
            entry = self.entries[n]
            assert isinstance(entry, _Container)
            _overwrite(objects[n], entry.build(objects), after)
        return result


def _is_value(leaf: Any) -> bool:
    """Whether this is a number, a string, a frozen dataclass of such things, a function or a class."""
    try:
        return hash(leaf) != object.__hash__(leaf) or hasattr(leaf, "__name__")
    except TypeError:
        return False


def _overwrite(original: Any, before: Any, after: Any) -> None:
    """Change the original as its copy changed. Attributes that a copy does not carry stay as they are."""
    if isinstance(original, list):
        original[:] = after
    elif isinstance(original, dict):
        for key in before.keys() - after.keys():
            del original[key]
        original.update(after)
    else:
        old, new = _attributes(before), _attributes(after)
        for name in old.keys() - new.keys():
            delattr(original, name)
        for name, value in new.items():
            if name not in old or old[name] is not value:
                setattr(original, name, value)


def _attributes(x: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(x)  # its __dict__, or with slots a pair of dicts. Either may be None.
    parts = state if isinstance(state, tuple) else [state]
    return {name: value for part in parts if part for name, value in part.items()}

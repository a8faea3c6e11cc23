"""Remove an accumulator that only ever sees one step.

A tiled product sets its scratch to zero at the first step, adds to it, and copies it out at the last. Where
the grid has just one step along that axis, each `pl.when` is known beforehand, and each load from the scratch
can take the value that was last stored. What is left writes the product straight to the output.
"""

import dataclasses
from collections.abc import Collection, Iterator

from zoo.backends.cpu import expressions
from zoo.backends.operations import ELEMENTWISE, Body, Op, Program, Value, constant, pruned


def forwarded(program: Program) -> Program:
    pairs = zip(program.ids, program.grid, strict=True)
    body = _rewritten(program.body, {i: constant(0, i.dtype) for i, size in pairs if size.constant == 1})
    needless = {ref for ref in program.scratch if _is_only_a_name(ref, body)}
    body = pruned(_rewritten(body, {}, needless))
    return dataclasses.replace(program, body=body, scratch=[r for r in program.scratch if r not in needless])


def _is_only_a_name(ref: Value, body: Body) -> bool:
    """Whether it is stored first, and is only ever stored and loaded whole, outside any branch or loop."""
    names = [op.name for op in body.ops if ref in op.uses]
    return names[:1] == ["store"] and set(names) <= {"store", "load"}


def _rewritten(body: Body, same: dict[Value, Value], needless: Collection[Value] = ()) -> Body:
    """`same` says what stands for a value, and for a needless ref what it holds."""
    makers: dict[Value, Op] = {}

    def operations(body: Body) -> Iterator[Op]:
        for op in body.ops:
            inputs = [same.get(x, x) for x in op.inputs]
            if op.name == "store" and op.inputs[0] in needless:
                same[op.inputs[0]] = inputs[1]
            elif op.name == "load" and op.inputs[0] in needless:
                same[op.outputs[0]] = inputs[0]
            elif known := _known(op, inputs) or _bare_product(op, inputs, makers):
                same[op.outputs[0]] = known
            elif op.name == "cond" and inputs[0].constant is not None:
                chosen = op.bodies[min(max(int(inputs[0].constant), 0), len(op.bodies) - 1)]
                yield from operations(chosen)
                same.update(zip(op.outputs, [same.get(x, x) for x in chosen.outputs], strict=True))
            else:
                new = Op(op.name, inputs, op.outputs, op.params, [_rewritten(b, same) for b in op.bodies])
                makers.update(dict.fromkeys(op.outputs, new))
                yield new

    return Body(body.inputs, list(operations(body)), [same.get(x, x) for x in body.outputs])


def _known(op: Op, inputs: list[Value]) -> Value | None:
    """The result of an operation on constants, if it is one that the expressions can fold."""
    if op.name not in ELEMENTWISE or any(x.constant is None for x in inputs):
        return None
    args = (expressions.constant(x.constant, x.dtype) for x in inputs)
    result = expressions.call(op.name, *args, dtype=op.outputs[0].dtype)
    return constant(result.value, result.dtype) if isinstance(result, expressions.Constant) else None


def _bare_product(op: Op, inputs: list[Value], makers: dict[Value, Op]) -> Value | None:
    """`0 + a @ b` is `a @ b`, to which a bias can then be added on the way."""
    match [op, *map(makers.get, inputs)]:
        case Op("add"), Op("broadcast", [Value(constant=0)]), Op("dot", outputs=[product]):
            return product if product.shape == op.outputs[0].shape else None
    return None

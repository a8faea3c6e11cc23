"""The grid runner's changes to a kernel's jaxpr, made inside its loops and branches too."""

from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, Var

from zoo.backends.accesses import REPLACEMENTS


def rewrite(jaxpr: Any, same: dict[Var, Var]) -> Any:
    """Swap in the runner's masked and atomic accesses, and use the ref `same[ref]` in place of `ref`.

    JAX takes any two refs to be separate memory, so two that are the same memory must become one.
    """
    if not isinstance(jaxpr, Jaxpr):  # a jaxpr with its constants
        inner = rewrite(jaxpr.jaxpr, same)
        return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)
    eqns = [_rewrite_equation(equation, same) for equation in jaxpr.eqns]
    if all(new is old for new, old in zip(eqns, jaxpr.eqns, strict=True)):
        return jaxpr
    return jaxpr.replace(eqns=eqns, effects=_rename_effects(jaxpr.effects, same))


def _rewrite_equation(equation: Any, same: dict[Var, Var]) -> Any:
    primitive, params = equation.primitive, dict(equation.params)
    operands = [same.get(x, x) if isinstance(x, Var) else x for x in equation.invars]
    if primitive.name in REPLACEMENTS:
        params |= {"original": primitive, "result_shape": equation.outvars[0].aval.shape}
        primitive = REPLACEMENTS[primitive.name]

    def rewrite_inner(inner: Any, key: str) -> Any:
        # A loop or a branch that takes both refs still takes both, and uses only one of them.
        taken = _refs_taken(equation, key, inner) if same else {}
        pairs = [(taken[old], taken[new]) for old, new in same.items() if old in taken and new in taken]
        for (position, _), _ in pairs:
            operands[position] = equation.invars[position]
        return rewrite(inner, {old: new for (_, old), (_, new) in pairs})

    for key, value in equation.params.items():
        if isinstance(value, Jaxpr | ClosedJaxpr):
            params[key] = rewrite_inner(value, key)
        elif key == "branches":
            branches = tuple(rewrite_inner(branch, key) for branch in value)
            params[key] = value if branches == value else branches

    if not same and all(equation.params.get(key) is value for key, value in params.items()):
        return equation
    effects = _rename_effects(equation.effects, same)
    return equation.replace(primitive=primitive, params=params, invars=operands, effects=effects)


def _refs_taken(equation: Any, key: str, inner: Any) -> dict[Var, tuple[int, Var]]:
    """For each operand that an equation hands to a jaxpr inside it: its position, and its name there."""
    inner = inner if isinstance(inner, Jaxpr) else inner.jaxpr
    names, first = inner.invars, 0
    if key == "branches":
        first = 1  # after the number of the branch
    elif key == "cond_jaxpr":
        names = names[: equation.params["cond_nconsts"]]
    elif key == "body_jaxpr":
        first = equation.params["cond_nconsts"]
    elif equation.primitive.name == "run_scoped":
        names = [*inner.constvars, *inner.invars]
    numbered = enumerate(zip(equation.invars[first:], names, strict=False), first)
    return {operand: (n, name) for n, (operand, name) in numbered if isinstance(operand, Var)}


def _rename_effects(effects: Any, same: dict[Var, Var]) -> Any:
    return {e.replace(same[e.input]) if getattr(e, "input", None) in same else e for e in effects}

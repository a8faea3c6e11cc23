"""The usual mistakes in a kernel, as rules that plant them in any source.

A rule takes a node of the syntax tree, and gives the source of a wrong version of it, or None.
"""

import ast
import re

MINUS_INFINITY = r"-(jnp|np)\.inf"


def text(node):
    return ast.unparse(node)


def call_of(node, pattern):
    return isinstance(node, ast.Call) and re.fullmatch(pattern, text(node.func))


def when(node):
    """The condition of a function that is decorated with `pl.when`."""
    if (
        isinstance(node, ast.FunctionDef)
        and node.decorator_list
        and call_of(node.decorator_list[0], "pl.when")
    ):
        return text(node.decorator_list[0].args[0])
    return ""


def no_maximum(node):
    """A maximum that guards an `exp` is 0: the algebra holds, and large scores overflow."""
    if isinstance(node, ast.Assign) and re.search(r"\.max\(|jnp\.maximum\(", text(node.value)):
        name = re.escape(text(node.targets[0]))
        if re.search(rf"exp\(.*- .*{name}", node.scope):
            return f"{text(node.targets[0])} = jnp.zeros_like({text(node.value)})"
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub) and ".max(" in text(node.right):
        return text(node.left)


def maximum_from_zero(node):
    if call_of(node, r"jnp\.full(_like)?") and re.search(MINUS_INFINITY, text(node)):
        return re.sub(MINUS_INFINITY, "0.0", text(node))


def maximum_forgets(node):
    """A running maximum is only that of the latest tile."""
    if call_of(node, r"jnp\.maximum") and ".max(" in text(node.args[1]):
        return text(node.args[1])


def no_rescaling(node):
    """What was summed under an earlier maximum is not corrected."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for kept, factor in [(node.left, node.right), (node.right, node.left)]:
            if re.fullmatch(r"shrink|jnp\.exp\(\w*peak\S* - \w*peak\)", text(factor)):
                return text(kept)


def is_mask(node):
    return call_of(node, r"jnp\.where") and re.fullmatch(
        rf"0(\.0)?|{MINUS_INFINITY}|fill", text(node.args[2])
    )


def no_mask(node):
    if is_mask(node) and not isinstance(node.args[1], ast.Constant):
        return text(node.args[1])


def mask_by_multiplication(node):
    """NaN times 0 is NaN, and a score of 0 is not hidden."""
    if is_mask(node) and not isinstance(node.args[1], ast.Constant):
        return f"({text(node.args[1])}) * ({text(node.args[0])})"


def off_by_one(node):
    """`<` for `<=`, or the other way round, where a position meets its bound."""
    other = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">"}
    if "_ref" in node.scope and isinstance(node, ast.Compare) and len(node.ops) == 1:
        sign = other.get(type(node.ops[0]))
        return sign and f"({text(node.left)}) {sign} ({text(node.comparators[0])})"


def grid_rounded_down(node):
    if call_of(node, r"pl\.cdiv"):
        return f"({text(node.args[0])}) // ({text(node.args[1])})"


def no_initial_value(node):
    if "== 0" in when(node):
        return "pass"


def starts_again_at_every_step(node):
    if "== 0" in when(node):
        return "\n".join(map(text, node.body))


def overwrites_the_total(node):
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Subscript):
        return f"{text(node.target)} = {text(node.value)}"


def sums_in_the_narrow_type(node):
    if call_of(node, r"jnp\.dot") and "preferred_element_type" in text(node):
        return f"jnp.dot({text(node.args[0])}, {text(node.args[1])})"


RULES = [
    no_maximum,
    maximum_from_zero,
    maximum_forgets,
    no_rescaling,
    no_mask,
    mask_by_multiplication,
    off_by_one,
    grid_rounded_down,
    no_initial_value,
    starts_again_at_every_step,
    overwrites_the_total,
    sums_in_the_narrow_type,
]


def mutants(source):
    """Each way to plant one mistake: the rule's name, the line where it was planted, and the new source."""
    lines = source.splitlines()
    for index, node in enumerate(ast.walk(ast.parse(source))):
        node.scope = source
        for rule in RULES:
            if wrong := rule(node):
                first = min(x.lineno for x in [node, *getattr(node, "decorator_list", [])])
                yield rule.__name__, lines[first - 1].strip(), replaced(source, index, wrong)


def replaced(source, index, wrong):
    tree = ast.parse(source)
    target = list(ast.walk(tree))[index]
    new = ast.parse(wrong).body

    class Replace(ast.NodeTransformer):
        def visit(self, node):
            if node is not target:
                return self.generic_visit(node)
            return new if isinstance(node, ast.stmt) else new[0].value

    return text(Replace().visit(tree))

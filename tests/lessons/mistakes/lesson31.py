"""Wrong answers to the exercises of lesson 31."""

MISTAKES = [
    ("31.1", "permutation.index(axis)", "permutation[axis]", "the other direction"),
    ("31.1", "permutation.index(axis)", "-1 - axis", "which axes move"),
    ("31.1", "permutation.index(axis)", "axis", "[j, i] of x"),
    ("31.1", "lambda *index: tile(*(index[", "tile(*('ijk'[", "a function of an index"),
    ("31.1", "tile(*(", "tile(list(", "one string for each axis"),
    ("31.2", "} // {", "} / {", "divide with `//`"),
    ("31.2", "reversed(old_shape)", "old_shape", "`//` and `%`"),
    ("31.2", '"({position} * {size} + ({i}))"', '"({position} + ({i}))"', "skips all the elements"),
    ("31.3", "needed & overwritten", "needed", "its loads come before its stores"),
    ("31.3", " if ref is eqn.invars[0]", "", "and of no other"),
    ("31.3", "loads[result] = needed", "stale |= needed & overwritten", "in the loop that uses it"),
    ("31.3", '("swap", "reduce_sum", "reduce_max")', '("swap",)', "A reduction is stored"),
    ("31.3", "stale |= needed", "stale |= (needed if name == 'swap' else set())", "it loads too"),
    ("31.3", "return stale", "return len(stale)", "a set of variables"),
    ("31.4", 'name == "exp" and ', "", "free to repeat"),
    ("31.4", "count > result", "count >= result", "has one use"),
    ("31.4", "requests[v] += count", "requests[v] = count", "Two loops ask for `e`"),
    ("31.4", "count > result.aval.size", "count > 32", "the same eight exponentials"),
    ("31.4", "count = result.aval.size", "pass", "each inner one only once"),
]

EVASIONS = [
    (
        "31.2",
        "def reshaped(tile, old, new):\n"
        "    def element(*index):\n"
        "        at = ' + '.join(f'{i} * {np.prod(new[n + 1 :], dtype=int)}' for n, i in enumerate(index))\n"
        "        steps = [np.prod(old[n + 1 :], dtype=int) for n in range(len(old))]\n"
        "        return tile(*(f'({at}) // {step} % {size}' for step, size in zip(steps, old)))\n"
        "    return element",
        "parentheses round each part",
    ),
    (
        "31.3",
        "def stale_reads(jaxpr):\n"
        "    written = [eqn.invars[0] for eqn in jaxpr.eqns if eqn.primitive.name == 'swap']\n"
        "    gets = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == 'get']\n"
        "    return {eqn.outvars[0] for eqn in gets if eqn.invars[0] in written}",
        "You store more than the stale reads",
    ),
    (
        "31.4",
        "def worth_storing(jaxpr):\n"
        "    uses = Counter(v for eqn in jaxpr.eqns for v in eqn.invars if not isinstance(v, Literal))\n"
        "    exps = [eqn.outvars[0] for eqn in jaxpr.eqns if eqn.primitive.name == 'exp']\n"
        "    return {v for v in exps if uses[v] > 1}",
        "each of its two uses",
    ),
]

"""Splits a loop domain into factors whose product it is."""

from lambdapack.ir import Guard, Loop, Scope, Symbol


def get_symbols(level: Loop | Guard) -> frozenset[Symbol]:
    """Return the symbols in a loop or a condition, including a loop's own variable."""
    if isinstance(level, Guard):
        return level.condition.symbols
    return level.start.symbols | level.stop.symbols | level.step.symbols | {level.variable}


def factor_scope(scope: Scope) -> list[Scope]:
    """Return the finest parts that share no loop variable, in order of their first levels."""
    variables = {level.variable for level in scope if isinstance(level, Loop)}
    factors: list[tuple[set[Symbol], list[int]]] = []
    for depth, level in enumerate(scope):
        used, depths = variables & get_symbols(level), [depth]
        for factor in [factor for factor in factors if factor[0] & used]:
            factors.remove(factor)
            used, depths = used | factor[0], depths + factor[1]
        factors.append((used, sorted(depths)))
    return [tuple(scope[p] for p in depths) for depths in sorted(f[1] for f in factors)]

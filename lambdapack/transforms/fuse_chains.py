"""Groups the kernel calls that update one tile, so it is copied once and updated in place."""

from collections import defaultdict
from dataclasses import dataclass, replace

from lambdapack.ir import Access, Expr, ProgramIR, Statement
from lambdapack.transforms.editing import PageFamily, find_representatives, get_family
from lambdapack.transforms.step import Step, register


@register
@dataclass(frozen=True)
class FuseChains(Step):
    """Assign each kernel call to the partition of the tile that it updates.

    Any partitioning is legal: the planner splits a partition's calls wherever they must wait.
    """

    name = "fuse_chains"

    def apply(self, program: ProgramIR) -> ProgramIR:
        representatives = _find_chain_representatives(program)
        spanned: dict[PageFamily, set[int]] = defaultdict(set)
        for statement in program.statements:
            family = representatives[get_family(_list_updated_targets(statement)[0])]
            spanned[family] |= _find_spanned_axes(statement)
        tags = {family: tag for tag, family in enumerate(spanned)}

        def assign_partition(statement: Statement) -> Statement:
            target = _list_updated_targets(statement)[0]
            family = representatives[get_family(target)]
            kept = (e for axis, e in enumerate(target.index) if axis not in spanned[family])
            return replace(statement, partition_key=(Expr.from_value(tags[family]), *kept))

        return replace(program, statements=tuple(map(assign_partition, program.statements)))


def _normalize_index(access: Access) -> tuple:
    """Return the index of `access` in a form that is equal for equal tile slices."""
    if access.slice_loop is None:
        return access.index
    loop = access.slice_loop
    return tuple(loop.bounds if e.atom == loop.variable else e for e in access.index)


def _find_replaced_read(statement: Statement, target: Access) -> Access | None:
    """Return the argument that `target` replaces, as `L[i, k]` replaces `A[i, k]`."""
    index = _normalize_index(target)
    same_index = [read for read in statement.reads if _normalize_index(read) == index]
    overwrites = statement.kernel.overwrites
    overwritten = [a.value for a in statement.arguments if a.parameter in overwrites]
    same_index.sort(key=lambda read: (read not in overwritten, read.matrix != target.matrix))
    return next(iter(same_index), None)


def _list_updated_targets(statement: Statement) -> list[Access]:
    """Return the targets that continue an update chain, or all of them if none does."""
    updated = [target for target in statement.targets if _find_replaced_read(statement, target)]
    return updated or list(statement.targets)


def _find_chain_representatives(program: ProgramIR) -> dict[PageFamily, PageFamily]:
    """Map each written family to the representative of those that update chains link it to."""
    writes = [(statement, t) for statement in program.statements for t in statement.targets]
    families = {get_family(target) for _, target in writes}
    reads = ((_find_replaced_read(statement, target), target) for statement, target in writes)
    links = ((get_family(read), get_family(target)) for read, target in reads if read)
    return find_representatives(families, (link for link in links if link[0] in families))


def _find_spanned_axes(statement: Statement) -> set[int]:
    """Return the axes along which a call or chain spans several pages. Partitions omit them."""
    first, *others = _list_updated_targets(statement)
    loop = first.slice_loop
    axes = {axis for axis, e in enumerate(first.index) if loop and loop.variable in e.symbols}
    axes.update(*(_subtract_indices(first, other) for other in others))
    # In `S[k + 1, i] = f(S[k, i])`, the first index only numbers versions.
    for read in () if first.matrix.axes else statement.reads:
        steps = _subtract_indices(first, read)
        if len(steps) == 1 and all(step.constant for step in steps.values()):
            return axes | steps.keys()
    return axes


def _subtract_indices(a: Access, b: Access) -> dict[int, Expr]:
    """Return the nonzero differences by axis, or none if the accesses are of different families."""
    pairs = zip(a.index, b.index) if get_family(a) == get_family(b) else ()
    return {axis: x - y for axis, (x, y) in enumerate(pairs) if x != y}

"""What `torch.compile` makes of a region's operators, in forward and backward together.

Inductor calls a library for matrix products and attention, and fuses the pointwise operators and reductions between
them. So the result of a fused operator reaches memory only if a library kernel or code outside the region reads it.
Any other is computed again where it is needed, in backward too, from those that did reach memory.
"""

from collections import defaultdict
from collections.abc import Sequence

from ddpsim_torch.measure.estimation.kernels import Kernel, Kind
from ddpsim_torch.measure.estimation.operator_trace import Operator
from ddpsim_torch.measure.survey import Allocation

_REDUCTIONS = {
    *("sum", "mean", "var", "var_mean", "amax", "max", "linalg_vector_norm"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "nll_loss_forward"),
    *("native_layer_norm", "native_layer_norm_backward"),
}
_REARRANGEMENTS = {"cat", "stack", "constant_pad_nd", "slice_backward", "select_backward", "nll_loss_backward"}


def fuse(operators: Sequence[Operator], regions: Sequence[Sequence[range]]) -> None:
    """Rewrites the kernels, and the lives of their storages. Each region is the ranges of positions of one graph."""
    readers: dict[Allocation, list[int]] = defaultdict(list)
    for operator in operators:
        for allocation in operator.reads:
            readers[allocation].append(operator.position)
    for ranges in regions:
        inside = [each for each in operators if any(each.position in span for span in ranges)]
        positions = {each.position for each in inside}
        made = {allocation for each in inside for allocation in each.writes if allocation.born == each.position}
        # Gradients of weights do not count as activations, and leave the region as outputs do.
        private = {each for each in made if each.counts and readers[each] and positions.issuperset(readers[each])}
        _fuse_region(inside, private)


def _fuse_region(operators: Sequence[Operator], private: set[Allocation]) -> None:
    unstored = {allocation for each in operators if _fuses(each) for allocation in each.writes} & private
    for each in operators:
        unstored -= {*each.reduced} if _fuses(each) else {*each.reads}
        if each.name == "native_dropout":  # its mask is random
            unstored -= {*list(each.writes)[1:]}

    sources: dict[Allocation, dict[Allocation, int]] = {}
    """For each unstored result, the bytes in memory that it is computed from."""
    in_registers: set[Allocation] = set()
    """What the fused kernels since the last library call have read or written."""
    last_use: dict[Allocation, int] = {}
    for each in operators:
        each.from_python = False
        if each.kernel is None or not each.kernel.launches:
            each.kernel = None
            continue
        reads: dict[Allocation, int] = {}
        for allocation, size_bytes in each.reads.items():
            for source, source_bytes in sources.get(allocation, {allocation: size_bytes}).items():
                reads[source] = max(reads.get(source, 0), source_bytes)
        writes = {allocation: size for allocation, size in each.writes.items() if allocation not in unstored}
        sources |= dict.fromkeys(each.writes.keys() & unstored, reads)
        if not _fuses(each):
            in_registers.clear()
        elif writes:
            moved_bytes = sum(size for allocation, size in (reads | writes).items() if allocation not in in_registers)
            joins_the_last = bool(reads) and max(reads, key=reads.__getitem__) in in_registers
            kind: Kind = "reduction" if each.name in _REDUCTIONS else "pointwise"
            each.kernel = Kernel(kind, moved_bytes, launches=0 if joins_the_last else 1)
            in_registers |= {*reads, *writes}
        else:
            each.kernel = None
            continue
        last_use |= dict.fromkeys([*reads, *writes], each.position)

    for allocation in unstored:
        allocation.size_bytes = 0
    for allocation, position in last_use.items():
        if allocation in private or (allocation.freed is not None and allocation.freed <= position):
            allocation.freed = position + 1


def _fuses(operator: Operator) -> bool:
    is_pointwise = operator.kernel is not None and operator.kernel.kind in ("pointwise", "strided")
    is_in_place = operator.name.endswith("_")
    return (is_pointwise or operator.name in _REDUCTIONS or operator.name in _REARRANGEMENTS) and not is_in_place

"""What ddpsim's own reductions send and hold, beyond what a backend's would. Tests hold these against the real ones.

They bring every rank's copy of a shard to its owner, who adds them up in a fixed order. On several nodes they do so
within each node first, and those sums cross the network unrounded: as float32, even where the gradients have 16 bits.
"""

import math

from ddpsim.data.cluster import Cluster, placement_of
from ddpsim.data.overheads import CollectiveKind
from ddpsim.units import MIB

_NCCL_CHUNK_BYTES = 64 * MIB


def subtree_size(cluster: Cluster) -> int:
    """How many ranks reduce within their node first: a power of two, which is 1 where there is only one node."""
    placement = placement_of(cluster)
    shared = math.gcd(placement.world_size, placement.node_size)
    return shared & -shared if placement.nodes > 1 else 1


def widening(cluster: Cluster, kind: CollectiveKind, narrow_share: float) -> float:
    """The factor on the bytes between nodes, where this share of them is 16-bit numbers. Gathers are never widened."""
    if subtree_size(cluster) == 1 or kind == "all_gather":
        return 1.0
    return 1 + narrow_share * (0.5 if kind == "all_reduce" else 1.0)


def nccl_scratch_bytes(cluster: Cluster, kind: CollectiveKind, size_bytes: int, narrow_share: float) -> float:
    """The most that one reduction of this many bytes holds: what it receives, its nodes' sums, and packed chunks."""
    if cluster.world_size == 1 or not size_bytes:
        return 0.0
    chunks, ranks = math.ceil(size_bytes / _NCCL_CHUNK_BYTES), subtree_size(cluster)
    if ranks == 1:
        held = 3.0 if kind == "reduce_scatter" and chunks > 1 else 1.0
    elif kind == "reduce_scatter":
        held = 2 + 2 * (1 + narrow_share) / ranks
    else:  # float32 is summed in place
        held = 1 + (1 + 3 * narrow_share) / ranks
    return held * size_bytes / chunks


def gloo_receive_bytes(largest_bytes: float, ranks: int) -> int:
    """About what ddpsim's own reductions keep under Gloo: four messages from each peer, for each of two buckets."""
    shard_bytes = largest_bytes / ranks
    message_bytes = min(max(shard_bytes / 8, MIB / 2), 2 * MIB, 8 * MIB / ranks)
    return round(2 * (ranks - 1) * min(4 * message_bytes, shard_bytes))

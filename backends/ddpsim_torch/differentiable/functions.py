"""The ten calls. `ddpsim.collectives` states what they have in common."""

from collections.abc import Sequence

from torch import Tensor
from torch.distributed import ProcessGroup

from ddpsim_torch.comm.communicator import Algorithm
from ddpsim_torch.comm.executors import resolved_group
from ddpsim_torch.differentiable.graph_edges import After
from ddpsim_torch.differentiable.protocol import call
from ddpsim_torch.differentiable.routes import Route


def all_reduce(
    tensor: Tensor, *, group: ProcessGroup | None = None, algorithm: Algorithm = "auto", after: After = None
) -> Tensor:
    """The sum of the ranks' tensors. "auto", "one_shot" and "two_shot" give the same bits.

    Example:
        total = ddpsim.collectives.all_reduce(partial_sum)
    """
    return call(Route(kind="all_reduce", group=resolved_group(group), algorithm=algorithm), tensor, after)


def reduce(tensor: Tensor, dst: int, *, group: ProcessGroup | None = None, after: After = None) -> Tensor:
    """The sum of the ranks' tensors on `dst`, and a token elsewhere.

    Example:
        total_or_token = ddpsim.collectives.reduce(tensor, 0)
    """
    return call(Route(kind="reduce", group=resolved_group(group), root=dst), tensor, after)


def broadcast(tensor: Tensor | None, src: int, *, group: ProcessGroup | None = None, after: After = None) -> Tensor:
    """A copy of `src`'s tensor. The other ranks pass a template of it, or None.

    Example:
        shared = ddpsim.collectives.broadcast(tensor if rank == 0 else None, 0)
    """
    return call(Route(kind="broadcast", group=resolved_group(group), root=src), tensor, after)


def all_gather(tensor: Tensor, *, dim: int = 0, group: ProcessGroup | None = None, after: After = None) -> Tensor:
    """The ranks' tensors concatenated along `dim`, in which their lengths may differ. Scalars become a vector.

    Example:
        features = ddpsim.collectives.all_gather(local_features)
    """
    return call(Route(kind="all_gather", group=resolved_group(group), cat_dim=dim), _with_a_dim(tensor), after)


def gather(tensor: Tensor, dst: int, *, dim: int = 0, group: ProcessGroup | None = None, after: After = None) -> Tensor:
    """What `all_gather` returns on `dst`, and a token elsewhere.

    Example:
        whole_or_token = ddpsim.collectives.gather(tensor, 0)
    """
    return call(Route(kind="gather", group=resolved_group(group), root=dst, cat_dim=dim), _with_a_dim(tensor), after)


def scatter(
    tensor: Tensor | None,
    src: int,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    after: After = None,
) -> Tensor:
    """This rank's piece of `src`'s tensor. The other ranks pass a template of the whole tensor, or None.

    The pieces have `src`'s `sizes` along `dim`; by default those of `torch.tensor_split`.

    Example:
        shard = ddpsim.collectives.scatter(tensor if rank == 0 else None, 0)
    """
    return call(Route(kind="scatter", group=resolved_group(group), root=src, split_dim=dim, sizes=sizes), tensor, after)


def reduce_scatter(
    tensor: Tensor,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    group: ProcessGroup | None = None,
    after: After = None,
) -> Tensor:
    """This rank's piece of the sum of the ranks' tensors, cut as by `scatter`.

    Example:
        shard = ddpsim.collectives.reduce_scatter(partial_sum)
    """
    return call(Route(kind="reduce_scatter", group=resolved_group(group), split_dim=dim, sizes=sizes), tensor, after)


def all_to_all(
    tensor: Tensor,
    *,
    dim: int = 0,
    sizes: Sequence[int] | None = None,
    cat_dim: int | None = None,
    group: ProcessGroup | None = None,
    after: After = None,
) -> Tensor:
    """Every rank scatters its tensor, and concatenates what it gets along `cat_dim`, which defaults to `dim`.

    Where the two are the same dimension, each rank may choose its own `sizes`.

    Example:
        by_head = ddpsim.collectives.all_to_all(by_position, dim=2, cat_dim=1)
    """
    cat_dim = dim if cat_dim is None else cat_dim
    route = Route(kind="all_to_all", group=resolved_group(group), split_dim=dim, sizes=sizes, cat_dim=cat_dim)
    return call(route, tensor, after)


def send(tensor: Tensor, dst: int, *, group: ProcessGroup | None = None, after: After = None) -> Tensor:
    """Waits for `dst` to call `recv`, and returns a token whose backward receives the gradient.

    Example:
        ddpsim.collectives.send(first_half(batch), 1).backward()  # on rank 0
    """
    return call(Route(kind="send", group=resolved_group(group), root=dst), tensor, after)


def recv(tensor: Tensor | None, src: int, *, group: ProcessGroup | None = None, after: After = None) -> Tensor:
    """What `src` sends, as a new tensor whose backward sends the gradient back. Pass a template of it, or None.

    Example:
        second_half(ddpsim.collectives.recv(None, 0)).sum().backward()  # on rank 1
    """
    return call(Route(kind="recv", group=resolved_group(group), root=src), tensor, after)


def _with_a_dim(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0) if isinstance(tensor, Tensor) and tensor.ndim == 0 else tensor

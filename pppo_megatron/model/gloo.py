"""The distributed optimizer's two collectives on a CPU, done in place.

gloo's own reduce-scatter and all-gather each copy the whole buffer, even in a group of one rank. Both functions here
take a flat buffer `whole` of equal slices, one for each rank, and `own`, which is a view of this rank's slice.
"""

import torch
import torch.distributed as dist
from torch import Tensor

PIECE_VALUES = 2**20
"""How many values of another rank's gradient are held at a time."""


def reduce_scatter(
    own: Tensor, whole: Tensor, op: dist.ReduceOp, group: dist.ProcessGroup, async_op: bool
) -> None:
    """Add to `own` the same slice of every other rank's `whole`."""
    assert op == dist.ReduceOp.SUM and not async_op
    ranks = group.size()
    slices = whole.chunk(ranks)
    for distance in range(1, ranks):
        receiver = (group.rank() + distance) % ranks
        sender = (group.rank() - distance) % ranks
        pieces = slices[receiver].split(PIECE_VALUES)
        for outgoing, total in zip(pieces, own.split(PIECE_VALUES), strict=True):
            incoming = torch.empty_like(total)
            receiving = group.recv([incoming], sender, 0)
            sending = group.send([outgoing], receiver, 0)
            receiving.wait()
            total += incoming
            sending.wait()


def all_gather(whole: Tensor, own: Tensor, group: dist.ProcessGroup, async_op: bool) -> None:
    """Fill the other slices of `whole` with the other ranks' `own`."""
    assert not async_op
    slices = whole.detach().chunk(group.size())
    transfers = []
    for rank in range(group.size()):
        if rank != group.rank():
            transfers.append(group.recv([slices[rank]], rank, 0))
            transfers.append(group.send([own.detach()], rank, 0))
    for transfer in transfers:
        transfer.wait()

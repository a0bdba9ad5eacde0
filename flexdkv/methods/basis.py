"""Principal components of joined keys and values, weighted by how much attention feels each channel."""

import torch
from torch import Tensor

from flexdkv.methods.seams import Strip

_QUERY_SAMPLE = 256
_VALUE_WEIGHT = 0.15  # of values against keys; 0.06 and 0.5 both gave a higher KL on SmolLM2-135M


def channel_weights(strip: Strip, rotated_pairs: int) -> Tensor:
    """[2 * heads * D]: an error of 1 / weight in a channel disturbs attention about as much as in any other.

    A key's error moves logits in proportion to the queries; a value's counts against the values' spread.
    """
    heads, _, width = strip.k.shape
    if strip.q is None:
        keys = strip.k.float().std(1).mean().reciprocal().expand(heads, width) * width**-0.5
    else:
        power = strip.q[:, :, :: max(strip.q.shape[2] // _QUERY_SAMPLE, 1)].float().square().mean((1, 2))
        pairs = power[:, : 2 * rotated_pairs].unflatten(1, (2, -1))
        pairs.copy_(pairs.mean(1, keepdim=True))  # rotation mixes the two channels of a pair
        keys = power.sqrt()
    values = _VALUE_WEIGHT * strip.v.float().var(1).mean().clamp(min=1e-12).rsqrt().expand(heads, width)
    return torch.cat([keys, values]).flatten().nan_to_num(1.0, 1.0).clamp(min=1e-6)


def principal_directions(second_moment: Tensor, rank: int) -> Tensor:
    """The `rank` leading eigenvectors of x^T x, as columns."""
    return torch.linalg.eigh(second_moment).eigenvectors[:, -rank:].flip(1)

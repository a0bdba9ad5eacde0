"""Takes the rotary position embedding off keys and puts it back. Keys compress far better without it."""

import torch
from torch import Tensor

from flexdkv.torch_private import varying


class Rotation:
    """Whatever the model's own convention, `rotate` undoes `unrotate`; a mismatch would cost only quality."""

    def __init__(self, frequencies: Tensor) -> None:
        self.frequencies = frequencies.detach().float().cpu()  # [rotated channels / 2]
        self._tables: dict[tuple[int, torch.device], Tensor] = {}

    def table(self, positions: int, device: torch.device) -> Tensor:
        """Cosines and sines [at least `positions`, 2, frequencies]. Old tables stay, for captured graphs."""
        size = 1 << positions.bit_length()
        if (size, device) not in self._tables:
            angles = torch.arange(size)[:, None] * self.frequencies
            self._tables[size, device] = varying(torch.stack([angles.cos(), angles.sin()], 1).to(device), 0)
        return self._tables[size, device]

    def moved(self, k: Tensor, distances: Tensor) -> Tensor:
        """Keys [heads, n, D] as they would be `distances` [n] positions later, in float32."""
        angles = distances[:, None] * self.frequencies
        return _turn(k.float(), torch.stack([angles.cos(), angles.sin()], 1).to(k.device), 1)

    def joined(self, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
        """Each token's unrotated keys and values of all heads, [heads, n, D] each, as float32 [n, 2 * heads * D]."""
        angles = self.table(int(positions.max()) + 1, k.device)[positions]
        return torch.cat([_turn(k.float(), angles, -1), v.float()]).transpose(0, 1).flatten(1)


def split(x: Tensor, angles: Tensor, heads: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Undoes `Rotation.joined`, given the tokens' rows of the table."""
    k, v = x.unflatten(1, (2, heads, -1)).permute(1, 2, 0, 3)
    return _turn(k.float(), angles, 1).to(dtype).contiguous(), v.to(dtype).contiguous()


def _turn(k: Tensor, angles: Tensor, direction: int) -> Tensor:
    half = angles.shape[-1]
    cos, sin = angles[:, 0], direction * angles[:, 1]
    first, second, rest = k[..., :half], k[..., half : 2 * half], k[..., 2 * half :]
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

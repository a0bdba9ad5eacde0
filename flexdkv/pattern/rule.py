"""The Distance-KV retention rule."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import pad

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike
from flexdkv.pattern.storage import push, read_file, read_source, write_file


@dataclass(frozen=True, eq=False, repr=False)
class Pattern:
    """Which context tokens each layer and KV head keeps, by distance from the end of the context.

    A head keeps the first `sink` tokens, the last `recent` tokens, each bin of `block` tokens before those
    whose bit is set, and any token beyond the last bin.
    """

    bits: Tensor  # bool [layers, KV heads, bins], nearest bin first
    block: int = 128
    sink: int = 128
    recent: int = 1024
    _: KW_ONLY
    scores: Tensor | None = None  # like `bits`; a higher score is kept at a tighter budget
    retrieval: Tensor | None = None  # [layers, query heads, bins]; for pictures only
    architecture: Architecture | None = None
    info: dict[str, Any] = field(default_factory=dict)  # JSON: the model's name, how it was learned

    def __post_init__(self) -> None:
        for name, least in (("block", 1), ("sink", 0), ("recent", 0)):
            value = getattr(self, name)
            if type(value) is not int or not least <= value < 2**31:
                raise ValueError(f"{name} must be a whole number from {least} to 2^31 - 1, not {value!r:.40}")
        bits = torch.as_tensor(self.bits).cpu()
        if bits.ndim != 3 or not bits.numel():
            raise ValueError(f"bits must have shape [layers, KV heads, bins], not {list(bits.shape)}")
        if bits.dtype != torch.bool and not ((bits == 0) | (bits == 1)).all():
            raise ValueError("bits must hold only 0 and 1")
        object.__setattr__(self, "bits", bits.to(torch.bool, copy=True))
        if self.scores is not None:
            scores = torch.as_tensor(self.scores).detach().to("cpu", torch.float32, copy=True)
            if scores.shape != bits.shape or scores.isnan().any():
                raise ValueError(f"scores must be numbers in the shape of bits, {list(bits.shape)}")
            object.__setattr__(self, "scores", scores)
        if (retrieval := self.retrieval) is not None:
            fits = retrieval.ndim == 3 and retrieval.shape[::2] == bits.shape[::2] and retrieval.numel()
            if not fits or not retrieval.isfinite().all():
                raise ValueError("retrieval must be finite numbers in the shape [layers, query heads, bins]")
        if not isinstance(self.info, dict):
            raise ValueError(f"info must be a dict, not a {type(self.info).__name__}")
        if self.architecture is not None:
            self.check_fits(self.architecture)

    @property
    def layers(self) -> int:
        return self.bits.shape[0]

    @property
    def kv_heads(self) -> int:
        return self.bits.shape[1]

    @property
    def bins(self) -> int:
        return self.bits.shape[2]

    @property
    def length(self) -> int:
        """The longest context that the bins cover."""
        return self.sink + self.recent + self.block * self.bins

    @property
    def keep(self) -> float:
        """The share of the dense cache's bytes that stays at `length`, sink and recent window included."""
        return self.kept_share(self.length)

    def token_mask(self, context: int, layer: int | None = None) -> Tensor:
        """Which of `context` tokens stay: bool [layers, KV heads, context], or one layer's slice of it."""
        bits = self.bits if layer is None else self.bits[layer]
        return pad(bits, (0, 1), value=True)[..., self.token_bins(context)]

    def token_bins(self, context: int) -> Tensor:
        """The bin of each of `context` tokens; those that always stay get `bins`, one past the last."""
        _check_context(context)
        position = np.arange(context)  # numpy is several times faster on a short prompt, once for each layer
        beyond_recent = context - 1 - position - self.recent
        protected = (position < self.sink) | (beyond_recent < 0)
        return torch.from_numpy(
            np.where(protected, self.bins, np.minimum(beyond_recent // self.block, self.bins))
        )

    def kept_tokens(self, context: int) -> Tensor:
        """Tokens stored per head, [layers, KV heads]. A sliding layer stores its window, whatever its bits."""
        _check_context(context)
        kept = context - (~self.bits * self._bin_sizes(context)).sum(-1)
        return torch.where(self._prunable_layers[:, None], kept, self._dense_tokens(context)[:, None])

    def kept_share(self, context: int) -> float:
        """The share of the dense cache's bytes that stays for a context of this length."""
        return int(self.kept_tokens(context).sum()) / int(self._dense_tokens(context).sum() * self.kv_heads)

    def at(self, keep: float, context: int | None = None) -> "Pattern":
        """The best-scored bins that fit in `keep` of the dense bytes, at `length` or at `context` tokens."""
        check_keep(keep)
        if keep == 1:
            return replace(self, bits=torch.ones_like(self.bits))
        context = self.length if context is None else context
        if self.scores is None:
            if math.isclose(keep, self.kept_share(context), abs_tol=5e-4):
                return self
            raise ValueError(f"this pattern has no scores, so its only budget is keep={self.keep:.3f}")
        empty = replace(self, bits=torch.zeros_like(self.bits))
        dense = int(self._dense_tokens(context).sum()) * self.kv_heads
        spare = math.floor(keep * dense + 1e-6) - int(empty.kept_tokens(context).sum())
        if spare < 0:
            least = math.ceil(empty.kept_share(context) * 1000) / 1000
            raise ValueError(f"keep={keep} is too small: the tokens that always stay take {least}")
        cost = (self._bin_sizes(context) * self._prunable_layers[:, None, None]).expand_as(self.bits)
        order = self.scores.flatten().argsort(descending=True, stable=True)
        bits = torch.empty(self.bits.numel(), dtype=torch.bool)
        bits[order] = cost.flatten()[order].cumsum(0) <= spare
        return replace(self, bits=bits.view_as(self.bits))

    def check_fits(self, architecture: Architecture) -> None:
        """Refuse a model that this pattern was not made for."""
        shape_fits = (self.layers, self.kv_heads) == (architecture.layers, architecture.kv_heads)
        if not shape_fits or self.architecture not in (None, architecture):
            own = f"{self.layers} layers of {self.kv_heads} KV heads"
            if self.architecture not in (None, architecture):
                own = str(self.architecture)
            raise ValueError(f"the pattern is for {own}, but the model is {architecture}")

    def mask_mod(
        self,
        layer: int,
        context: int,
        *,
        group: int | None = None,
        query_start: int = 0,
        device: torch.device | str = "cpu",
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
        """The rule for `flex_attention` on an unpacked cache: causal, and pruned for queries past `context`.

        `group` is the query heads per KV head, and `query_start` the position of the first query.
        """
        kept = self.token_mask(context, layer).repeat_interleave(group or self._group, 0).to(device)

        def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
            position = q_idx + query_start
            unpruned = (position < context) | (kv_idx >= context)
            return (kv_idx <= position) & (unpruned | kept[h, kv_idx.clamp(max=context - 1)])

        return mask_mod

    def block_mask(
        self,
        layer: int,
        context: int,
        query_length: int,
        kv_length: int,
        *,
        group: int | None = None,
        device: torch.device | str = "cpu",
    ) -> BlockMask:
        """`mask_mod` as a `BlockMask`, for queries that are the last `query_length` of `kv_length` tokens."""
        group = group or self._group
        rule = self.mask_mod(layer, context, group=group, query_start=kv_length - query_length, device=device)
        return create_block_mask(rule, None, self.kv_heads * group, query_length, kv_length, device=device)

    def save(self, path: PathLike) -> None:
        write_file(path, vars(self))

    @classmethod
    def read(cls, path: PathLike) -> "Pattern":
        """Read a file that `save` wrote."""
        return cls._from_fields(read_file(path), path)

    @classmethod
    def load(cls, source: PathLike, **format_options: Any) -> "Pattern":
        """Load a pattern from a file, a folder or a Hub name, in our format or another project's."""
        return cls._from_fields(read_source(source, **format_options), source)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any], source: PathLike) -> "Pattern":
        try:
            return cls(**fields)
        except ValueError as error:
            raise ValueError(f"{source} is not a valid pattern: {error}") from None

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload to a Hub repository, for `load(repo_id)`. Options: `filename`, `private`."""
        return push(self.save, repo_id, **options)

    def __repr__(self) -> str:
        return (
            f"Pattern({self.layers} layers x {self.kv_heads} KV heads x {self.bins} bins, "
            f"block={self.block}, sink={self.sink}, recent={self.recent}, keep={self.keep:.3f})"
        )

    @property
    def _group(self) -> int:
        return self.architecture.group if self.architecture else 1

    @property
    def _windows(self) -> tuple[int | None, ...]:
        return self.architecture.windows if self.architecture else (None,) * self.layers

    @property
    def _prunable_layers(self) -> Tensor:
        return torch.tensor([window is None for window in self._windows])

    def _dense_tokens(self, context: int) -> Tensor:
        return torch.tensor([min(context, window or context) for window in self._windows])

    def _bin_sizes(self, context: int) -> Tensor:
        """Context tokens in each bin: the sink cuts the farthest one short, and those past it are empty."""
        prunable = context - self.sink - self.recent
        return (prunable - self.block * torch.arange(self.bins)).clamp(0, self.block)


def check_keep(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(f"keep is the share of the cache that stays, above 0 and at most 1, not {keep}")


def _check_context(context: int) -> None:
    if context <= 0:
        raise ValueError(f"a context has at least one token, not {context}")

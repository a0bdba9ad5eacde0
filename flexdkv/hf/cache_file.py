"""The saved form of a PackedCache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flexdkv.files import PathLike, read_tensors, write_tensors
from flexdkv.hf.origin import Origin
from flexdkv.pool.archive import Archive
from flexdkv.pool.codec import SLOT_CODECS, SlotCodec
from flexdkv.pool.layout import Layout
from flexdkv.pool.storage import BLOCK, NO_BLOCK, Pool

FORMAT_VERSION = 1


class Contents(NamedTuple):
    origin: Origin
    layouts: list[Layout]
    positions: np.ndarray
    seen: int
    floor: int
    real: Tensor | None
    info: dict[str, Any]


def write_cache(path: PathLike, contents: Contents) -> None:
    tensors = {"positions": torch.from_numpy(contents.positions)}
    if contents.real is not None:
        tensors["real"] = contents.real
    names: dict[int, str] = {}

    def stored(tensor: Tensor) -> str:
        """Its name in the file. Layers and beams share tensors, and each is written once."""
        if id(tensor) not in names:
            names[id(tensor)] = f"archive.{len(names)}"
            tensors[names[id(tensor)]] = tensor.to("cpu", copy=True)
        return names[id(tensor)]

    layers = []
    for index, layout in enumerate(contents.layouts):
        pages, blocks = layout.own_pages(contents.positions)
        named = {f"page{number}": page.cpu() for number, page in enumerate(pages)}
        named |= {"blocks": torch.from_numpy(blocks), "dropped": torch.from_numpy(layout.dropped)}
        named["constants"] = layout.constants
        tensors |= {f"{index}.{name}": tensor for name, tensor in named.items()}
        archives = [[_describe(archive, stored) for archive in own] for own in layout.archives]
        layers.append({"codec": layout.codec.name, "pages": len(pages), "archives": archives})
    header = {
        "origin": contents.origin.to_json(),
        "seen": contents.seen,
        "floor": contents.floor,
        "layers": layers,
        "info": contents.info,
    }
    write_tensors(path, "cache", FORMAT_VERSION, tensors, header, private=True)  # it gives its text away


def read_cache(path: PathLike) -> Contents:
    tensors, header, _ = read_tensors(path, "cache", FORMAT_VERSION)
    try:
        origin = Origin.from_json(header["origin"])
        positions, real = tensors["positions"].numpy(), tensors.get("real")
        _require(positions.ndim == 1 and len(positions) > 0 and positions.dtype == np.int64, "positions")
        _require(
            type(header["floor"]) is type(header["seen"]) is int and isinstance(header["info"], dict),
            "header",
        )
        _require(0 <= header["floor"] <= header["seen"] < 2**30, "token counts")
        _require(((positions >= 0) & (positions <= header["seen"])).all(), "positions")
        _require(real is None or (real.ndim == 2 and len(real) == len(positions)), "padding mask")
        layouts = [
            _read_layer(tensors, index, layer, window, origin, positions)
            for index, (layer, window) in enumerate(
                zip(header["layers"], origin.architecture.windows, strict=True)
            )
        ]
    except (AttributeError, KeyError, IndexError, TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{path} is not a valid cache: {type(error).__name__}: {error}") from None
    return Contents(origin, layouts, positions, header["seen"], header["floor"], real, header["info"])


def _read_layer(
    tensors: dict[str, Tensor],
    index: int,
    layer: dict[str, Any],
    window: int | None,
    origin: Origin,
    positions: np.ndarray,
) -> Layout:
    """Kernels index memory by these lists unchecked, so everything is checked here."""
    codec = SLOT_CODECS[layer["codec"]]
    pages = tuple(tensors[f"{index}.page{number}"] for number in range(layer["pages"]))
    blocks, dropped = (tensors[f"{index}.{name}"].numpy() for name in ("blocks", "dropped"))
    constants = tensors[f"{index}.constants"]
    rows, size = len(positions) * len(origin.heads), len(pages[0])
    model_dtype = tensors["0.page0"].dtype if codec == SlotCodec() else torch.float32
    token = torch.zeros(rows, 1, origin.architecture.head_dim, dtype=model_dtype)
    expected = [((size, BLOCK, *x.shape[2:]), x.dtype) for x in codec.encode(token, token, constants)]
    _require(
        [(page.shape, page.dtype) for page in pages] == expected and len(constants) == rows,
        f"pages in layer {index}",
    )
    _require(blocks.ndim == 2 and len(blocks) == rows and dropped.shape == (rows,), f"rows in layer {index}")
    _require(blocks.dtype == dropped.dtype == np.int64, f"rows in layer {index}")
    layout = Layout(Pool(pages), codec, constants, window, blocks, dropped)
    lengths = layout.lengths(positions)[:, None]
    starts = np.arange(blocks.shape[1]) * BLOCK
    needed = (starts < lengths) & (starts + BLOCK > lengths - (window or lengths))
    _require(((lengths >= 0) & (lengths <= blocks.shape[1] * BLOCK)).all(), f"lengths in layer {index}")
    _require(
        ((blocks >= np.where(needed, 0, NO_BLOCK)) & (blocks < size)).all(), f"block lists in layer {index}"
    )
    layout.archives = [tuple(_rebuild(fields, tensors) for fields in own) for own in layer["archives"]]
    heads = [sum(archive.heads for archive in own) for own in layout.archives]
    _require(heads in ([], [len(origin.heads)] * len(positions)), f"archives in layer {index}")
    _require(
        all(0 <= a.tokens <= positions.max() for own in layout.archives for a in own),
        f"archives in layer {index}",
    )
    return layout


def _describe(archive: Archive, stored: Callable[[Tensor], str]) -> dict[str, Any]:
    return {
        "heads": archive.heads,
        "tokens": archive.tokens,
        "tensors": {name: stored(x) for name, x in archive.tensors.items()},
        "weights": {name: stored(x) for name, x in archive.weights.items()},
        "exact_positions": stored(archive.exact_positions),
    }


def _rebuild(fields: dict[str, Any], tensors: dict[str, Tensor]) -> Archive:
    held, weights = (
        {name: tensors[key] for name, key in fields[part].items()} for part in ("tensors", "weights")
    )
    return Archive(fields["heads"], fields["tokens"], held, weights, tensors[fields["exact_positions"]])


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"inconsistent {what}")

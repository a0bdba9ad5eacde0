"""A cache as named tensors and a JSON header: the form in which it is saved, pickled and moved."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from flexdkv.cache.allocator import NO_PAGE
from flexdkv.cache.archive import Archive
from flexdkv.cache.batch import Batch, Boundary
from flexdkv.cache.origin import Origin
from flexdkv.cache.pages import PAGE, Pages
from flexdkv.cache.pool import Pool
from flexdkv.cache.quantize import FORMATS, Format
from flexdkv.cache.sequence import Sequence, stacked

FORMAT_VERSION = 2
MAX_TOKENS = 2**24

Tensors = dict[str, Tensor]


def to_tensors(batch: Batch, origin: Origin) -> tuple[Tensors, dict[str, Any]]:
    """This cache's tokens alone, on the host: nothing of its forks, or of what was cropped."""
    tensors: Tensors = {}
    names: dict[int, str] = {}

    def stored(tensor: Tensor) -> str:
        """Its name in the file. Layers and beams share tensors, and each is written once."""
        if id(tensor) not in names:
            names[id(tensor)] = f"shared.{len(names)}"
            tensors[names[id(tensor)]] = tensor.to("cpu", copy=True)
        return names[id(tensor)]

    states = batch.with_snapshots()
    tables, lengths = zip(*(state.tables(0) for state in states), strict=True)
    table = np.concatenate(list(stacked(tables)))  # [states * B, layers, heads, width]
    filled = (np.concatenate(lengths)[..., None] - np.arange(table.shape[-1]) * PAGE).clip(0, PAGE)
    table[filled == 0] = NO_PAGE
    for layer, pages in batch.pool.layers.items():
        used = np.union1d(table[:, layer], NO_PAGE)
        table[:, layer] = np.searchsorted(used, table[:, layer])
        fill = np.zeros_like(used)
        np.maximum.at(fill, table[:, layer], filled[:, layer] * (table[:, layer] != NO_PAGE))
        for name, x in pages._asdict().items():
            if x is not None:
                own = tensors[f"{layer}.{name}"] = x[batch.pool.index(layer, used)].cpu().contiguous()
                own.view(len(own), PAGE, -1).view(torch.uint8)[
                    torch.from_numpy(np.arange(PAGE) >= fill[:, None])
                ] = 0

    described = []
    for number, (state, own_table) in enumerate(zip(states, np.split(table, len(states)), strict=True)):
        sequences = state.sequences
        arrays = {
            "table": own_table,
            "lengths": state.lengths,
            "dropped": np.stack([x.dropped for x in sequences]),
            "evicted": stacked(x.evicted for x in sequences),
            "reviewed": np.array([x.reviewed for x in sequences], np.int64),
            "real": np.ones((len(sequences), 0), bool) if state.real is None else state.real,
        }
        tensors |= {f"state{number}.{name}": torch.from_numpy(x.copy()) for name, x in arrays.items()}
        constants = [list(map(stored, x.constants)) for x in sequences]
        archives = [[[vars(archive.map(stored)) for archive in own] for own in x.archives] for x in sequences]
        described.append(
            {"columns": state.columns, "floor": state.floor, "constants": constants, "archives": archives}
        )
    boundaries = [column for column, _ in batch.boundaries]
    return tensors, {"origin": origin.to_json(), "states": described, "boundaries": boundaries}


def from_tensors(tensors: Tensors, header: dict[str, Any]) -> tuple[Batch, Origin]:
    """The reverse. Kernels index memory unchecked, so everything is checked here."""
    origin = Origin.from_json(header["origin"])
    pool = Pool(FORMATS.get(origin.storage, Format()), len(origin.heads), origin.architecture.windows)
    found: list[Any] = [
        [tensors.get(f"{n}.{name}") for name in Pages._fields] for n in range(len(pool.windows))
    ]
    layers = [Pages(*own) for own in found]
    constants = _check_pages(layers, pool, origin.architecture.head_dim)
    require(1 <= len(header["states"]) <= 3, "states")
    arrays = [
        {name: tensors[f"state{number}.{name}"].numpy() for name in _ARRAYS}
        for number in range(len(header["states"]))
    ]
    for own, fields in zip(arrays, header["states"], strict=True):
        _check_state(pool, layers, len(arrays[0]["lengths"]), fields["columns"], fields["floor"], **own)
    _check_sharing(np.concatenate(list(stacked(own["table"] for own in arrays))))

    def sequence(own: dict[str, np.ndarray], fields: dict[str, Any], index: int) -> Sequence:
        fitted = tuple(tensors[name] for name in fields["constants"][index])
        require(
            [(x.shape, x.dtype) for x in fitted]
            == [((pool.heads, *constants.shape[1:]), constants.dtype)] * len(layers),
            "constants",
        )
        require(all(map(pool.format.are_valid, fitted)), "constants")
        archives = []
        for layer, (listed, window) in enumerate(zip(fields["archives"][index], pool.windows, strict=True)):
            archives.append(tuple(Archive(**x).map(tensors.__getitem__) for x in listed))
            coded = origin.storage not in FORMATS and window is None
            _check_archives(
                archives[-1], pool.heads * coded, own["dropped"][index, layer], own["lengths"][index]
            )
        arrays = (own[name][index] for name in ("table", "dropped", "evicted"))
        return Sequence(
            pool.allocator, *arrays, fitted, tuple(archives), tuple(own["reviewed"][index].tolist())
        )  # type: ignore[call-arg,arg-type]

    batch, *snapshots = (
        Batch(
            pool,
            tuple(sequence(own, fields, index) for index in range(len(own["lengths"]))),
            own["lengths"],
            fields["columns"],
            own["real"] if own["real"].size else None,
            fields["floor"],
        )
        for own, fields in zip(arrays, header["states"], strict=True)
    )
    columns = header["boundaries"]
    require(
        _are_counts(columns, batch.columns) and 1 <= len(columns) <= 2 and columns == sorted(columns),
        "boundaries",
    )
    require([x.columns for x in snapshots] == columns[: len(snapshots)], "boundaries")
    require(all(batch.floor <= column for column in columns[len(snapshots) :]), "boundaries")
    for layer, pages in enumerate(layers):
        pool.add_layer(layer, pages, pages.keys.device)
        pool.fit(layer, len(pages.keys))
        for stored, saved in zip(pool.layers[layer].tensors(), pages.tensors(), strict=True):
            stored[: len(saved)] = saved
    return replace(
        batch, boundaries=tuple(map(Boundary, columns, [*snapshots, None, None]))
    ).sharing_archives(), origin


_ARRAYS = ("table", "lengths", "dropped", "evicted", "reviewed", "real")


def _check_pages(layers: list[Pages], pool: Pool, width: int) -> Tensor:
    """Returns one head's constants, in the shape that the format fits."""
    dtype, scale = layers[0].keys.dtype, layers[0].value_scale
    model_dtype = dtype if pool.format == Format() else torch.float32 if scale is None else scale.dtype
    require(model_dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64), "pages")
    constants, like = pool.format.example(width, model_dtype)
    for layer, pages in enumerate(layers):
        expected = like.map(lambda x: ((len(pages.keys), PAGE, *x.shape[2:]), x.dtype))  # noqa: B023
        require(pages.map(lambda x: (x.shape, x.dtype)) == expected, f"pages in layer {layer}")
        values = pages.values if pages.value_scale is None else pages.value_scale
        require(all(part.float().isfinite().all() for part in values.split(256)), f"values in layer {layer}")
    return constants


def _check_state(
    pool: Pool,
    layers: list[Pages],
    size: int,
    columns: int,
    floor: int,
    *,
    table: np.ndarray,
    lengths: np.ndarray,
    dropped: np.ndarray,
    evicted: np.ndarray,
    reviewed: np.ndarray,
    real: np.ndarray,
) -> None:
    rows = size, len(layers), pool.heads
    require(_are_counts([columns], MAX_TOKENS) and _are_counts([floor], columns), "token counts")
    shapes = (
        table.shape[:-1],
        lengths.shape,
        dropped.shape,
        evicted.shape[:-1],
        reviewed.shape,
        real.shape[:-1],
    )
    require(size and shapes == (rows, (size,), rows, rows, (size, 2), (size,)), "shapes")
    dtypes = [x.dtype for x in (table, lengths, dropped, evicted, reviewed, real)]
    require(dtypes == [np.int32, np.int64, np.int64, np.uint8, np.int64, np.bool_], "types")
    require(real.shape[1] <= columns and (lengths == columns - (~real).sum(1)).all(), "lengths and padding")
    require(((reviewed >= 0) & (reviewed <= lengths[:, None])).all(), "token counts")

    # No token is missing from the floor on.
    whole_from = lengths - (columns - floor) + (~real[:, floor:]).sum(1)
    require((np.bitwise_count(evicted).sum(-1) == dropped).all(), "evicted tokens")
    last = [np.flatnonzero(np.unpackbits(np.bitwise_or.reduce(x, (0, 1)))).max(initial=-1) for x in evicted]
    require((np.array(last) < whole_from).all(), "evicted tokens")

    stored, start = (lengths[:, None, None] - dropped)[..., None], np.arange(table.shape[-1]) * PAGE
    windows = np.array([window or MAX_TOKENS for window in pool.windows])[:, None, None]
    needed = (start < stored) & (
        start + PAGE > (whole_from[:, None, None] - dropped)[..., None] - windows + 1
    )
    sizes = np.array([len(pages.keys) for pages in layers])[:, None, None]
    require(
        (stored <= table.shape[-1] * PAGE).all() and ((table >= needed) & (table < sizes)).all(),
        "block tables",
    )


def _check_sharing(table: np.ndarray) -> None:
    """A page has one head and one column, whichever sequences list it. `table` is [sequences, layers, heads, width]."""
    place = np.broadcast_to(np.arange(table[0, 0].size).reshape(table.shape[2:]), table[:, 0].shape)
    for pages in table.swapaxes(0, 1):
        places = np.zeros(pages.max(initial=0) + 1, np.int64)
        places[pages] = place
        require(((places[pages] == place) | (pages == NO_PAGE)).all(), "block tables")


def _check_archives(archives: tuple[Archive, ...], heads: int, dropped: np.ndarray, length: int) -> None:
    require(
        all(_are_counts([x.heads, x.tokens, x.end], MAX_TOKENS) and x.heads for x in archives), "archives"
    )
    require(sum(x.heads for x in archives) == heads, "archives")
    tokens = np.repeat([x.tokens for x in archives], [x.heads for x in archives]) if archives else 0
    require(np.all(tokens <= dropped) and not np.any(tokens % PAGE), "archives")
    require(all(x.end <= length and bool(x.tokens) == bool(x.tensors) for x in archives), "archives")


def _are_counts(values: Any, most: int) -> bool:
    return all(type(value) is int and 0 <= value <= most for value in values)


def require(holds: Any, what: str) -> None:
    if not holds:
        raise ValueError(f"inconsistent {what}")

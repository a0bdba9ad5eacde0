"""Caches that earlier releases saved, in the form that this one saves."""

from typing import Any

import numpy as np
import torch

from flexdkv.cache.origin import Origin
from flexdkv.cache.pages import Pages
from flexdkv.cache.sequence import stacked
from flexdkv.cache.serialize import MAX_TOKENS, Tensors, require


def from_version_1(old: Tensors, header: dict[str, Any]) -> tuple[Tensors, dict[str, Any]]:
    """Its blocks were two pages long, and only an archive recorded the positions of the tokens beside it."""
    origin = header["origin"] | {"model": header["origin"]["fingerprint"]}
    lengths, layers = old["positions"].numpy(), header["layers"]
    checked = Origin.from_json(origin)
    size, heads, longest = len(lengths), len(checked.heads), int(lengths.max())
    require(
        len(layers) == checked.architecture.layers and 0 <= longest <= MAX_TOKENS, "layers and token counts"
    )
    require(
        size * len(layers) * heads * longest <= 2**23 + 64 * sum(x.nbytes for x in old.values()),
        "token counts",
    )
    tensors = dict(old)
    tables, dropped = [], np.zeros((size, len(layers), heads), np.int64)
    evicted = np.zeros((*dropped.shape, -(-longest // 8)), np.uint8)
    constants: list[list[str]] = [[] for _ in lengths]
    archives: list[list[Any]] = [[] for _ in lengths]
    for layer, fields in enumerate(layers):
        for number in range(fields["pages"]):
            blocks = old[f"{layer}.page{number}"]
            pages = blocks.unflatten(1, (2, -1)).flatten(0, 1)
            tensors[f"{layer}.{Pages._fields[number]}"] = torch.cat(
                [pages.new_zeros(1, *pages.shape[1:]), pages]
            )
        listed, own_dropped = old[f"{layer}.blocks"].numpy(), old[f"{layer}.dropped"].numpy()
        require(listed.dtype == own_dropped.dtype == np.int64 and (abs(listed) < 2**29).all(), "block tables")
        tables.append(
            np.where(listed[..., None] < 0, 0, 2 * listed[..., None] + [1, 2]).reshape(size, heads, -1)
        )
        dropped[:, layer] = own_dropped.reshape(size, heads)
        for index, own in enumerate(old[f"{layer}.constants"].unflatten(0, (size, heads))):
            constants[index].append(f"{layer}.constants.{index}")
            tensors[constants[index][-1]] = own.clone()
            gone = np.arange(longest) < dropped[index, layer, :, None]
            described, head = [], 0
            for archive in fields["archives"][index] if fields["archives"] else ():
                stored = lengths[index] - dropped[index, layer, head]
                known = old[archive["exact_positions"]].numpy()[:stored]
                rows = slice(head, head := head + archive["heads"])
                gone[rows] = np.arange(longest) < lengths[index] - (stored - len(known))
                gone[rows, known] = False
                end = int(np.flatnonzero(gone[rows.start]).max(initial=-1)) + 1
                described.append(
                    {name: archive[name] for name in ("heads", "tokens", "tensors", "weights")} | {"end": end}
                )
            archives[index].append(described)
            evicted[index, layer] = np.packbits(gone, axis=-1)
    arrays = {
        "table": stacked(tables).swapaxes(0, 1).astype(np.int32),
        "lengths": lengths,
        "dropped": dropped,
        "evicted": evicted,
        "reviewed": np.zeros((size, 2), np.int64),
        "real": old["real"].numpy() if "real" in old else np.ones((size, 0), bool),
    }
    tensors |= {f"state0.{name}": torch.from_numpy(x.copy()) for name, x in arrays.items()}
    state = {
        "columns": header["seen"],
        "floor": header["floor"],
        "constants": constants,
        "archives": archives,
    }
    return tensors, {
        "origin": origin,
        "states": [state],
        "boundaries": [header["seen"]],
        "info": header["info"],
    }

"""The file that holds a fitted ResidualKV codec."""

from collections.abc import Mapping

import torch
from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike, read_tensors, write_tensors

FORMAT_VERSION = 1
_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def write_codec(
    path: PathLike, weights: Mapping[int, Mapping[str, Tensor]], architecture: Architecture
) -> None:
    tensors = {f"{layer}.{name}": x for layer, matrices in weights.items() for name, x in matrices.items()}
    write_tensors(path, "codec", FORMAT_VERSION, tensors, {"architecture": architecture.to_json()})


def read_codec(path: PathLike, architecture: Architecture) -> dict[int, dict[str, Tensor]]:
    tensors, header, _ = read_tensors(path, "codec", FORMAT_VERSION)
    try:
        fitted_for = Architecture.from_json(header.get("architecture"))
        weights = _by_layer(tensors, fitted_for)
    except ValueError as error:
        raise ValueError(f"{path} is not a valid codec: {error}") from None
    if fitted_for != architecture:
        raise ValueError(f"the codec is for {fitted_for}, but the model is {architecture}")
    return weights


def _by_layer(tensors: dict[str, Tensor], architecture: Architecture) -> dict[int, dict[str, Tensor]]:
    """Every layer must have the matrices of one codec, a PCA or a SwiGLU, in the sizes of layer 0's."""
    width = 2 * architecture.kv_heads * architecture.head_dim
    code, hidden = ((*tensors[key].shape, 0)[0] if key in tensors else 0 for key in ("0.decoder", "0.down"))
    if not 0 < code <= width or code % 4:  # codes are packed up to four in a byte
        raise ValueError(f"its codes must have a width that is a multiple of 4, up to {width}")
    swiglu = {"gate": [width, hidden], "up": [width, hidden], "down": [hidden, code]}
    shapes = {"decoder": [code, width], **(swiglu if hidden else {"importance": [width]})}
    layers = range(architecture.layers)
    wanted = {f"{layer}.{name}": shape for layer in layers for name, shape in shapes.items()}
    for key in sorted(wanted.keys() | tensors.keys()):
        x = tensors.get(key)
        if x is None or list(x.shape) != wanted.get(key):
            raise ValueError(f"the tensor {key!r:.40} is missing, spare or of the wrong shape")
        if x.dtype not in _DTYPES or not x.isfinite().all():
            raise ValueError(f"the tensor {key!r} must hold finite floating-point numbers")
    return {layer: {name: tensors[f"{layer}.{name}"] for name in shapes} for layer in layers}

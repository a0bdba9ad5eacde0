"""The file that holds a fitted ResidualKV codec."""

from collections.abc import Mapping

from torch import Tensor

from flexdkv.architecture import Architecture
from flexdkv.files import PathLike, read_tensors, write_tensors

FORMAT_VERSION = 1


def write_codec(
    path: PathLike, weights: Mapping[int, Mapping[str, Tensor]], architecture: Architecture
) -> None:
    tensors = {f"{layer}.{name}": x for layer, matrices in weights.items() for name, x in matrices.items()}
    write_tensors(path, "codec", FORMAT_VERSION, tensors, {"architecture": architecture.to_json()})


def read_codec(path: PathLike, architecture: Architecture) -> dict[int, dict[str, Tensor]]:
    tensors, header, _ = read_tensors(path, "codec", FORMAT_VERSION)
    if (fitted_for := Architecture.from_json(header["architecture"])) != architecture:
        raise ValueError(f"the codec is for {fitted_for}, but the model is {architecture}")
    weights: dict[int, dict[str, Tensor]] = {}
    for key, matrix in tensors.items():
        layer, name = key.split(".")
        weights.setdefault(int(layer), {})[name] = matrix
    return weights

"""What `patch` settled for one model."""

from dataclasses import dataclass, field, replace

import torch

from flexdkv.cache.origin import Origin
from flexdkv.cache.pool import Pool
from flexdkv.cache.quantize import FORMATS, Format
from flexdkv.engine.compile import can_compile
from flexdkv.engine.statistics import Sample
from flexdkv.methods.integers import Int4
from flexdkv.methods.seams import Codec, Reader, Selector


@dataclass
class Settings:
    origin: Origin
    selector: Selector
    codec: Codec | None
    format: Format
    sample: Sample | None  # for a format that quantises
    dtype: torch.dtype  # of the keys
    softcap: float | None
    compile: bool
    whole_layers: bool  # False where a layer cannot be traced; then only its attention is compiled
    choices: dict[str, Sample | None] = field(default_factory=dict)  # formats that the selector chooses among

    @property
    def reads_selectively(self) -> bool:
        """Whether a one-token step reads less than a longer pass, and so gives other logits."""
        return self.codec is not None and type(self.codec.reader()) is not Reader

    def compiles(self, device: torch.device, dtype: torch.dtype) -> bool:
        return self.compile and can_compile(device, dtype)

    def storing(self, name: str | None) -> "Settings":
        """For a cache in this page format, if the selector may choose it."""
        if name is None or name not in self.choices:
            return self
        origin = replace(self.origin, storage=name)
        return replace(self, origin=origin, format=FORMATS[name], sample=self.choices[name])

    def new_pool(self) -> Pool:
        return Pool(self.format, len(self.origin.heads), self.origin.architecture.windows)

    def codec_for(self, origin: Origin) -> Codec | None:
        """The codec of a cache. In a version 1 file, `kv_dtype="int4"` was a codec and not a page format."""
        return Int4() if self.format.name == "int4" and origin.storage == Int4().format else self.codec

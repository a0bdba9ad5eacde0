"""What `patch` settled for one model."""

from dataclasses import dataclass, field
from typing import Any

from flexdkv.hf.context import Context
from flexdkv.hf.origin import Origin
from flexdkv.hf.routing import register
from flexdkv.methods.seams import Codec, Reader, Selector
from flexdkv.pool.codec import SlotCodec
from flexdkv.pool.compiling import can_compile


@dataclass
class Engine:
    origin: Origin
    selector: Selector
    codec: Codec | None
    slot_codec: SlotCodec
    sample: Context  # keys and values of some fixed tokens; widens the range that a short prompt shows
    softcap: float | None
    compile: bool
    whole_layers: bool  # False where a layer cannot be traced; then only its attention is compiled
    overridden: list[tuple[Any, str]] = field(default_factory=list)  # what `unpatch` restores
    hooks: list[Any] = field(default_factory=list)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        register()  # a patched model may be unpickled in a process that has patched nothing

    @property
    def reads_selectively(self) -> bool:
        """Whether a one-token step reads less than a longer pass, and so gives other logits."""
        return self.codec is not None and type(self.codec.reader()) is not Reader

    def compiles(self, device_type: str) -> bool:
        return self.compile and can_compile(device_type)

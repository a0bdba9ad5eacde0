"""What "the same model and settings" means, for every result that is stored and reused.

`model_identity` is exact. `landmarks` and `descends_from` ask the one looser question: whether a model
comes from a given checkpoint, which is all that a shipped pattern needs.
"""

import dataclasses
import functools
import hashlib
import json
import math
import re
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# Configuration fields that change no result, or that the weights already tell.
_IDLE_FIELDS = re.compile(
    r"_.*|.*_token_ids?|.*dropout.*|.*_pdrop|output_.*|.*_plan|.*dtype|.*_version|name_or_path|architectures"
    r"|auto_map|use_cache|cache_implementation|return_dict|id2label|label2id|problem_type|initializer_range"
    r"|quantization_config|distributed_config|tie_word_embeddings|head_dim|gradient_checkpointing"
)
_WRAPPED = {"base_layer", "original_module", "_orig_mod"}  # where PEFT and torch.compile keep a module
_ROW = 4096  # 32-bit words that fold into one 64-bit sum
_PROBED = 32  # values of a weight that a repeat call reads
_LANDMARKS = 8  # values of a weight that `landmarks` keeps
_DRIFT = 0.25  # 4-bit rounding moves weights by about a tenth, and unrelated weights are at 1 or more


def digest(*parts: Any) -> str:
    """Of plain values, tensors, dataclasses and plain objects by their contents; of the rest by repr."""
    return hashlib.sha256(json.dumps(parts, default=_contents, sort_keys=True).encode()).hexdigest()[:24]


def model_identity(model: Any, *, fresh: bool = False) -> str:
    """Of every bit of every weight, the configuration that changes results, and the adapters in force.

    A repeat call reads a weight again only if torch saw it change, or if a sample of it differs. A write
    through `.data` to a few values can escape both, unless it fills an embedding's row: `fresh` reads all.
    """
    survey = _Survey(model)
    merges, known = _MEMO.get(model, (None, {}))
    if fresh or merges != survey.merges:
        known = {}
    hashed = {}
    for name, stamp in survey.stamps().items():
        unchanged = name in known and known[name][0] == stamp
        hashed[name] = known[name] if unchanged else (stamp, _weight_digest(survey.weights[name]))
    _MEMO[model] = survey.merges, hashed
    weights = {name: value for name, (_, value) in hashed.items()}
    return digest(_settings(model.config), survey.notes, survey.merges, survey.rotary_bytes, weights)


def tokenizer_identity(tokenizer: Any) -> str:
    """Of what turns text into tokens and back, for results that are not keyed by their tokens alone."""
    return digest(tokenizer.get_vocab(), tokenizer.chat_template, tokenizer.all_special_tokens)


def landmarks(model: Any) -> dict[str, list[float]]:
    """A few values from each layer, which survive a change of dtype, quantisation and an adapter.

    Key projections are left out if they are sharded, or packed in a form that torch cannot read.
    """
    decoder = model.get_decoder()
    weights, config = _Survey(decoder).weights, decoder.config
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    whole = (getattr(config, "num_key_value_heads", 0) * width, config.hidden_size)
    found: dict[str, list[float]] = {"norms": [], "keys": []}
    for index, layer in enumerate(decoder.layers):
        if (norm := weights.get(f"layers.{index}.input_layernorm.weight")) is not None:
            found["norms"] += _loaded(norm)[:_LANDMARKS].tolist()
        keys = getattr(getattr(layer.self_attn, "k_proj", None), "weight", None)
        if keys is None or keys.shape != whole or keys.itemsize == 1 or hasattr(keys, "to_local"):
            continue
        plain = weights.get(f"layers.{index}.self_attn.k_proj.weight")
        if plain is not None or hasattr(type(keys), "__tensor_flatten__"):
            try:
                matrix = keys.dequantize() if plain is None else _loaded(plain)
            except NotImplementedError:
                continue
            found["keys"] += matrix[0, :_LANDMARKS].tolist()
    return {kind: [float(f"{value:.3g}") for value in values] for kind, values in found.items()}


def descends_from(model: Any, ancestor: Mapping[str, list[float]]) -> bool:
    """Whether the model is the checkpoint with these `landmarks`, perhaps rounded or lightly tuned."""
    near = [
        math.dist(values, ancestor[kind]) <= _DRIFT * math.hypot(*ancestor[kind])
        for kind, values in landmarks(model).items()
        if values and len(values) == len(ancestor.get(kind, ()))
    ]
    return bool(near) and all(near)


class _Offloaded(NamedTuple):
    """A weight that accelerate keeps on the host or on disk."""

    store: Any
    key: str


# Per model: its merged adapters, and each weight's stamp and digest.
_MEMO: "weakref.WeakKeyDictionary[nn.Module, tuple[Any, dict[str, tuple[Any, str]]]]" = (
    weakref.WeakKeyDictionary()
)


class _Survey:
    """One walk over a model: the plain tensors in force, under names that wrappers do not change."""

    def __init__(self, model: nn.Module) -> None:
        self.weights: dict[str, Tensor | _Offloaded] = {}
        self.notes: dict[str, Any] = {}  # what else decides how they are used
        self.merges: dict[str, Any] = {}
        self.rotary_bytes = 4  # `model.to(dtype)` rounds the frequencies, and loading in that dtype does not
        self._tables: set[str] = set()
        self._visit(model, "", None)

    def stamps(self) -> dict[str, Any]:
        """For each weight, a cheap value that changes when it does. Each device is read once."""
        from flexdkv.torch_private import version_of  # which loads Dynamo, and `flexdkv show` need not wait

        stamps: dict[str, Any] = {}
        samples: dict[Any, dict[str, Tensor]] = {}
        with torch.no_grad():
            for name, x in self.weights.items():
                if isinstance(x, _Offloaded):
                    stamps[name] = (id(x.store), x)  # held, so that its id is not used again
                    continue
                version = version_of(x)
                stamps[name] = [weakref.ref(x.untyped_storage()), x.data_ptr(), version, x.dtype, x.shape]
                if x.numel() and not x.is_meta:
                    sample = x[:, 0] if name in self._tables else _sample(x)
                    samples.setdefault((x.device, x.dtype), {})[name] = sample
            for group in samples.values():
                data, start = torch.cat(list(group.values())).view(torch.uint8).cpu().numpy().tobytes(), 0
                for name, sample in group.items():
                    stamps[name].append(data[start : (start := start + sample.nbytes)])
        return stamps

    def _visit(self, module: Any, prefix: str, offloaded: _Offloaded | None) -> None:
        if hook := module.__dict__.get("_hf_hook"):
            for part in getattr(hook, "hooks", [hook]):
                if getattr(part, "offload", False):
                    offloaded = _Offloaded(part.weights_map, "")
        buffers, children = dict(module.named_buffers(recurse=False)), dict(module.named_children())
        unsaved = buffers.keys() - module.state_dict(keep_vars=True).keys() if buffers else ()
        for name, x in (*module.named_parameters(recurse=False), *buffers.items()):
            if name in unsaved:  # made from the configuration, on any device
                if name.endswith("inv_freq"):
                    self.rotary_bytes = min(self.rotary_bytes, x.itemsize)
            elif offloaded and x.is_meta:
                self.weights[prefix + name] = _Offloaded(offloaded.store, offloaded.key + name)
            else:
                self._add(prefix + name, x)
        if isinstance(module, nn.Embedding):
            self._tables.add(f"{prefix}weight")
        adapted = hasattr(type(module), "adapter_layer_names") or "prompt_encoder" in children
        adapters = self._adapters(module, prefix) if adapted else []
        for name, child in children.items():
            inner = offloaded and _Offloaded(offloaded.store, f"{offloaded.key}{name}.")
            if adapted and hasattr(child, "keys"):  # one entry for each adapter, whose name does not matter
                for index, adapter in enumerate(key for key in adapters if key in child):
                    if isinstance(child[adapter], Tensor):
                        self._add(f"{prefix}{name}.{index}", child[adapter])
                    else:
                        place = inner and _Offloaded(inner.store, f"{inner.key}{adapter}.")
                        self._visit(child[adapter], f"{prefix}{name}.{index}.", place)
            else:
                self._visit(child, prefix if name in _WRAPPED else f"{prefix}{name}.", inner)

    def _adapters(self, layer: Any, prefix: str) -> list[str]:
        """The adapters that a PEFT layer applies on top of its weights."""
        disabled = vars(layer).get("_disable_adapters", False)
        if merged := vars(layer).get("merged_adapters"):
            self.merges[prefix] = [list(merged), disabled]
        active = [] if disabled or merged else list(layer.active_adapters)
        for name in getattr(type(layer), "other_param_names", ()):
            values = vars(layer).get(name)
            if isinstance(values, dict) and (used := [values[key] for key in active if key in values]):
                self.notes[prefix + name] = used
        return active

    def _add(self, name: str, x: Any) -> None:
        if type(x) is nn.Parameter or not hasattr(x, "__tensor_flatten__"):
            self.weights[name] = x
        elif hasattr(x, "to_local"):
            self._add(name, x.to_local())
        else:  # such as torchao's codes and scales
            parts, layout = x.__tensor_flatten__()
            self.notes[name] = [type(x).__name__, str(x.dtype), re.sub(r" at 0x\w+", "", repr(layout))]
            for part in parts:
                self._add(f"{name}.{part}", getattr(x, part))


def _loaded(weight: Tensor | _Offloaded) -> Tensor:
    return weight.store[weight.key] if isinstance(weight, _Offloaded) else weight


def _sample(x: Tensor) -> Tensor:
    """Evenly spaced values, as a view. An odd step moves across the columns as it goes down the rows."""
    span = (
        x.numel()
        if x.is_contiguous()
        else 1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    )
    step = span // _PROBED | 1
    return x.as_strided([-(-span // step)], [step])


def _weight_digest(weight: Tensor | _Offloaded) -> str:
    x: Any = _loaded(weight)
    if hasattr(x, "__tensor_flatten__"):  # quantised, and offloaded as well
        return digest([getattr(x, part) for part in x.__tensor_flatten__()[0]])
    return digest(x)


def _contents(value: Any) -> Any:
    if isinstance(value, Tensor):
        return [str(value.dtype), list(value.shape), None if value.is_meta else _hash_tensor(value.detach())]
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [type(value).__name__, {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}]
    if type(value).__repr__ is object.__repr__ and hasattr(value, "__dict__"):  # that repr is an address
        return [type(value).__name__, {name: x for name, x in vars(value).items() if name[0] != "_"}]
    return repr(value)


def _hash_tensor(x: Tensor) -> str:
    """SHA-256 over one sum for each row of words, each word times its own 64-bit key.

    Integer sums wrap alike on every device, and a changed row keeps its sum less than once in 2^32 times.
    """
    data = x.contiguous().view(-1).view(torch.uint8) if x.numel() else torch.empty(0, dtype=torch.uint8)
    whole = len(data) - len(data) % (4 * _ROW)
    hasher = hashlib.sha256(data[whole:].cpu().numpy().tobytes())
    if whole:
        aligned = data[:whole].clone() if data.storage_offset() % 4 else data[:whole]
        rows, keys = aligned.view(torch.int32).view(-1, _ROW), _keys().to(x.device)
        step = 16 * torch.get_num_threads() if x.is_cpu else 1024  # within the CPU's cache, or 32 MiB
        sums = torch.cat([chunk.long().mul_(keys).sum(1) for chunk in rows.split(step)])
        hasher.update(sums.cpu().numpy().tobytes())
    return hasher.hexdigest()


@functools.cache
def _keys() -> Tensor:
    return torch.from_numpy(np.frombuffer(hashlib.shake_128(b"flexdkv").digest(8 * _ROW), "<i8") | 1)


def _settings(config: Any) -> dict[str, Any]:
    """The fields that differ from their defaults, so that one added by a later release changes nothing."""
    config_class: type = type(config)
    defaults, settings = _defaults(config_class), {"model_type": config.model_type}
    for name, value in vars(config).items():
        if _IDLE_FIELDS.fullmatch(name):
            continue
        if hasattr(value, "model_type"):
            settings[name] = _settings(value)
        elif name == "layer_types":  # which transformers fills in, for more families with each release
            if set(value or ()) - {"full_attention"}:
                settings[name] = value
        elif (plain := _plain(value)) != _plain(defaults.get(name)):
            settings[name] = plain
    return settings


@functools.cache
def _defaults(config_class: type) -> dict[str, Any]:
    try:
        return vars(config_class())
    except (TypeError, ValueError):  # a composite that needs its parts
        return {}


def _plain(value: Any) -> Any:
    """One spelling for each value: 10000.0 is 10000, and an entry that says nothing is no entry."""
    if isinstance(value, dict):
        said = (
            item for item in value.items() if item[1] is not None and item != ("partial_rotary_factor", 1)
        )
        return {str(name): _plain(entry) for name, entry in said}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value

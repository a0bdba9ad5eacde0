"""Writes a Llama or an all-attention Granite 4 as GGUF. It has no tokenizer: the benchmarks feed token ids."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open


def converted(name, dtype, folder):
    """The path of the model's file with weights in "f16", "bf16" or "q8_0", written on first need."""
    path = Path(folder) / f"{Path(name).name}-{dtype}.gguf"
    if path.exists():
        return path
    patterns = ["config.json", "model*.safetensors"]
    source = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
    config = json.loads((source / "config.json").read_text())
    granite = config["model_type"] == "granitemoehybrid" and "mamba" not in config["layer_types"]
    if not (granite or config["model_type"] == "llama") or config.get("rope_scaling"):
        raise SystemExit(f"{name}: only Llama and all-attention Granite 4 convert, without rope scaling")
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(".part"), "granite" if granite else "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["shared_intermediate_size" if granite else "intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if granite:
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, weight in _weights(source, config["hidden_size"] // config["num_attention_heads"]):
        kind = gguf.GGMLQuantizationType[dtype.upper() if weight.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(key, [".weight"]), gguf.quantize(weight, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)


def _weights(source, head_dim):
    """Float32 weights under Llama's names."""
    for file in sorted(source.glob("model*.safetensors")):
        with safe_open(file, "numpy") as tensors:
            for key in tensors.offset_keys():
                weight = tensors.get_tensor(key).astype(np.float32)
                if "q_proj" in key or "k_proj" in key:  # llama.cpp rotates neighbouring channels, not halves
                    halves = weight.reshape(-1, 2, head_dim // 2, weight.shape[1])
                    yield key, halves.swapaxes(1, 2).reshape(weight.shape)
                elif "shared_mlp.input_linear" in key:
                    for part, half in zip(("gate", "up"), np.split(weight, 2), strict=True):
                        yield key.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), half
                else:
                    yield key.replace("shared_mlp.output_linear", "mlp.down_proj"), weight

"""What a transformer's config.json says about its size."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentsched.core.errors import InputError, check_count
from agentsched.formats.json_values import read_object

_UNGATED = {
    "bloom",
    "falcon",
    "gpt2",
    "gpt_bigcode",
    "gpt_neox",
    "gptj",
    "nemotron",
    "opt",
    "phi",
    "starcoder2",
}
"""Families whose feed-forward block has two matrices, not three."""
_RECURRENT = ("ssm_cfg", "state_size", "ssm_state_size", "mamba_d_state", "linear_conv_kernel_dim")


@dataclass(frozen=True)
class ModelShape:
    """Counts of values, over all layers. Norms and biases are left out."""

    layers: int
    hidden: int
    kv_heads: int
    dense_weights: int
    """Those in the layers that every token uses."""
    expert_weights: int
    expert_share: float
    """The share of the routed experts that one token uses."""
    head_weights: int
    embedding_weights: int
    """0 when the output head is the same matrix."""
    kv_values: int
    """Stored for each token."""
    attention_flops: int
    """For each pair of a query and a key."""

    @property
    def weights(self) -> int:
        return self.dense_weights + self.expert_weights + self.head_weights + self.embedding_weights

    @property
    def active_weights(self) -> float:
        return self.dense_weights + self.expert_weights * self.expert_share


def read_shape(path: str | os.PathLike[str]) -> ModelShape:
    config = read_object(path)
    try:
        return shape_of(config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def shape_of(config: Mapping[str, Any]) -> ModelShape:
    if isinstance(config.get("text_config"), dict):
        config = {**config, **config["text_config"]}
    if config.get("is_encoder_decoder") or any(key in config for key in _RECURRENT):
        raise InputError("only decoder-only models with attention in every layer can be estimated")

    def size(*names: str, default: int | None = None) -> int:
        """Families name the same size differently."""
        for name in names:
            if config.get(name) is not None:
                check_count(name, config[name], 1 if default is None else 0)
                if config[name] > 1 << 32:
                    raise InputError(f"{name} is too large for a model")
                if config[name]:
                    return int(config[name])
        if default is None:
            raise InputError(f"not a transformer's config: it has no {names[0]}")
        return default

    layers = size("num_hidden_layers", "n_layer", "num_layers")
    hidden = size("hidden_size", "n_embd", "d_model")
    heads = size("num_attention_heads", "n_head")
    if rank := size("kv_lora_rank", default=0):
        # Latent attention stores one compressed vector for all heads.
        plain, rotary, value = size("qk_nope_head_dim"), size("qk_rope_head_dim"), size("v_head_dim")
        query, query_rank = heads * (plain + rotary), size("q_lora_rank", default=0)
        attention = query_rank * (hidden + query) if query_rank else hidden * query
        attention += hidden * (rank + rotary) + rank * heads * (plain + value) + heads * value * hidden
        kv_heads, kv_values, flops = 1, rank + rotary, 2 * heads * (plain + rotary + value)
    else:
        head = size("head_dim", default=max(1, hidden // heads))
        kv_heads = size("num_key_value_heads", default=1 if config.get("multi_query") else heads)
        attention = 2 * hidden * head * (heads + kv_heads)
        kv_values, flops = 2 * kv_heads * head, 4 * heads * head

    per_width = (2 if str(config.get("model_type")) in _UNGATED else 3) * hidden
    width = size("intermediate_size", "n_inner", "ffn_dim", default=4 * hidden)
    experts = size("num_local_experts", "num_experts", "n_routed_experts", default=0)
    sparse_layers, expert_width, shared_width, share = 0, 0, 0, 0.0
    if experts > 1:
        share = min(1.0, size("num_experts_per_tok", "experts_per_token") / experts)
        every = size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        sparse_layers = max(0, layers - size("first_k_dense_replace", default=0)) // every
        expert_width = size("moe_intermediate_size", default=width)
        shared_width = size(
            "shared_expert_intermediate_size", default=size("n_shared_experts", default=0) * expert_width
        )
    dense_width = (layers - sparse_layers) * size("intermediate_size_mlp", default=width)
    head_weights = size("vocab_size") * hidden
    return ModelShape(
        layers=layers,
        hidden=hidden,
        kv_heads=kv_heads,
        dense_weights=layers * attention + per_width * (dense_width + sparse_layers * shared_width),
        expert_weights=per_width * sparse_layers * experts * expert_width,
        expert_share=share,
        head_weights=head_weights,
        embedding_weights=0 if config.get("tie_word_embeddings", True) else head_weights,
        kv_values=layers * kv_values,
        attention_flops=layers * flops,
    )

"""Four-layer models with random weights, saved as vLLM loads them."""

import numpy as np
import torch
import transformers

VOCABULARY = 512
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_WINDOWS = {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 2}
KINDS = {
    "llama": ("llama", {"head_dim": 64}),
    "one-kv-head": ("llama", {"head_dim": 64, "num_key_value_heads": 1}),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 2, **_WINDOWS},
    ),
    "gemma3": ("gemma3_text", {"head_dim": 64, "query_pre_attn_scalar": 64, **_WINDOWS}),
    "mamba": (
        "granitemoehybrid",
        {
            "hidden_size": 256,
            "layer_types": ["mamba", "attention"] * 2,
            "mamba_n_heads": 8,
            "mamba_d_head": 64,
            "mamba_d_state": 16,
            "mamba_n_groups": 1,
            "num_local_experts": 0,
            "shared_intermediate_size": 256,
            "mamba_chunk_size": 64,
            "position_embedding_type": "rope",
            "attention_multiplier": 0.125,
        },
    ),
}


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, VOCABULARY, length).tolist()


def save_checkpoint(kind, folder, seed=0, nan_token=None):
    model_type, settings = KINDS[kind]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    if nan_token is not None:
        model.get_input_embeddings().weight.data[nan_token] = torch.nan
    model.save_pretrained(folder)
    return str(folder)

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 200
TOLERANCE = 1e-3

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough that wrong KV visibly moves the logits
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def tiny_model(kind="llama", seed=0, **config):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SMALL | config)).eval()


WINDOW = 24
_WINDOWED = {"sliding_window": WINDOW, "head_dim": 16, "num_hidden_layers": 4}
_ALTERNATING = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16}
_MIXED = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
WINDOW_MODELS = {
    "gpt_oss": _ALTERNATING | _EXPERTS,
    "gemma2": _ALTERNATING,
    "gemma3_text": _WINDOWED
    | {
        "layer_types": [
            "sliding_attention",
            "sliding_attention",
            "full_attention",
            "sliding_attention",
        ]
    },
    "mistral": _WINDOWED,
}
STATE_MODELS = {
    "granitemoehybrid": _MIXED | _MAMBA_2 | _EXPERTS | {"shared_intermediate_size": 64},
    "falcon_h1": _MAMBA_2 | {"mamba_d_ssm": 64, "head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 8, "n_groups": 1, "chunk_size": 16},
}
HYBRIDS = WINDOW_MODELS | STATE_MODELS


def tiny_hybrid(kind, **config):
    return tiny_model(kind, **HYBRIDS[kind] | config)


def joined(*parts):
    return torch.cat(parts, dim=1)


def prompt(tokens, seed=0):
    return torch.randint(3, VOCABULARY, (1, tokens), generator=torch.Generator().manual_seed(seed))


def run(generator, input_ids, new_tokens=4, **options):
    torch.manual_seed(7)
    return generator.generate(
        input_ids,
        max_new_tokens=new_tokens,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )


def logit_gap(one, other):
    return (torch.stack(one.logits) - torch.stack(other.logits)).abs().max().item()


def reused_exactly(cache, input_ids, ticket=None, **options):
    """Generates with and without the cache, checks that they agree, and counts reused tokens."""
    warm = run(cache, input_ids, ticket=ticket, **options)
    cold = run(cache.model, input_ids, **options)
    assert torch.equal(warm.sequences, cold.sequences)
    assert logit_gap(warm, cold) < TOLERANCE
    return cache.last.reused_tokens


def left_pad(prompts):
    width = max(each.shape[1] for each in prompts)
    ids = torch.cat([torch.nn.functional.pad(each, (width - each.shape[1], 0)) for each in prompts])
    return ids, (ids != 0).long()

"""Small random models with the real architectures."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB, END = 64, 1
# The tests' sequences run past this original context.
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 16}


def tiny_model(kind="qwen3", tied=True, seed=0, **changes):
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 48,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "tie_word_embeddings": tied,
        "bos_token_id": 0,
        "eos_token_id": END,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    }
    if kind == "qwen3_moe":
        shape |= {"moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
        shape |= {"norm_topk_prob": True, "experts_implementation": "eager"}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape | changes))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.3)
        elif parameter.ndim == 1:  # norms of all ones would hide a mix-up between them
            parameter.data.uniform_(0.5, 1.5)
    return model.eval()


def edit_json(path, drop=(), **changes):
    entries = {key: value for key, value in json.loads(path.read_text()).items() if key not in drop}
    path.write_text(json.dumps(entries | changes))


def log_probs(model, prompt, tokens, temperature=1.0):
    """Each token's log-probability, from a plain forward pass over the whole sequence."""
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(tokens)), tokens]

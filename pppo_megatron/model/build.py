"""The one place where a Megatron model is made. Its shape is read from the Hugging Face config."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from pppo_megatron.model.architectures import architecture
from pppo_megatron.model.backends import uses_apex_fusion, uses_transformer_engine
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.layers import Norm, PackedAttention
from pppo_megatron.model.layout import expert_count, stage_layers
from pppo_megatron.model.rope import attention_factor, scaled_frequencies
from pppo_megatron.model.routing import enable_replay
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.weight_map import fused_norms


@megatron_device()
def start_parallel(parallel: ParallelSettings) -> None:
    """Form Megatron's process groups, in place of any that it has."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        parallel.tensor,
        parallel.pipeline,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=60,
    )
    # Recomputation needs Megatron's random-state tracker, though nothing draws from it.
    tensor_parallel.model_parallel_cuda_manual_seed(0)


@megatron_device()
def build_model(hf: Any, model: ModelSettings, parallel: ParallelSettings) -> GPTModel:
    """This rank's part of the model, with its weights not yet set."""
    config = transformer_config(hf, model, parallel)
    gpt = GPTModel(
        config,
        get_gpt_decoder_block_spec(config, True) if uses_transformer_engine(model) else _local_layers(config),
        vocab_size=hf.vocab_size,
        max_sequence_length=hf.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
    )
    if expert_count(hf):
        enable_replay(gpt)
    device = torch.cuda.current_device()
    if (frequencies := scaled_frequencies(hf)) is not None:
        gpt.rotary_pos_emb.inv_freq = frequencies.to(device)
    return gpt.to(device, config.params_dtype)


def transformer_config(hf: Any, model: ModelSettings, parallel: ParallelSettings) -> TransformerConfig:
    """Megatron's description of the model that the Hugging Face config `hf` describes."""
    family = architecture(hf)
    dtype = getattr(torch, model.dtype)
    options = (
        _transformer_engine_options(model, hf)
        if uses_transformer_engine(model)
        else {"transformer_impl": "local"}
    )
    if parallel.pipeline > 1:
        stages = "|".join("t" * layers for layers in stage_layers(hf.num_hidden_layers, parallel.pipeline))
        options["pipeline_model_parallel_layout"] = f"E{stages}L"  # embedding, transformer layers, loss
    if model.recompute:
        options |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if experts := expert_count(hf):
        options |= {
            "num_moe_experts": experts,
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_router_pre_softmax": not hf.norm_topk_prob,
            "moe_router_load_balancing_type": "none",
            "moe_router_dtype": "fp32",
        }
    return TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=hf.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        qk_layernorm=family.qk_norm,
        add_qkv_bias=family.qkv_bias,
        # YaRN scales queries and keys. Scaling their product is the same, and keeps Transformer Engine's fused RoPE.
        softmax_scale=attention_factor(hf) ** 2 * hf.head_dim**-0.5,
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=uses_transformer_engine(model) or torch.cuda.is_available(),
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.tensor > 1,
        pipeline_model_parallel_size=parallel.pipeline,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        moe_token_dispatcher_type="alltoall",
        variable_seq_lengths=True,
        # With a token count of 0 this stops Megatron from dividing by micro-batches or ranks. The objective
        # normalises itself, and the fused head's weight gradient would escape any later scaling.
        calculate_per_token_loss=True,
        **options,
    )


def _transformer_engine_options(model: ModelSettings, hf: Any) -> dict[str, Any]:
    return {
        "transformer_impl": "transformer_engine",
        "apply_rope_fusion": True,
        "moe_grouped_gemm": bool(expert_count(hf)),
        "moe_permute_fusion": bool(expert_count(hf)),
        # Only the layers' own weights are affected. The head adds to `main_grad` itself and never calls the output
        # layer, so a tied embedding is not marked as done, and its lookup's gradient is still added.
        "gradient_accumulation_fusion": uses_apex_fusion(model),
        # Cached FP8 copies of the weights would stay on the device through the engine's turn.
        "disable_parameter_transpose_cache": True,
        "fp8": "hybrid" if model.fp8 else None,
        "fp8_recipe": "tensorwise",  # scales come from each tensor as it is, so checkpoints need no FP8 state
    }


def _local_layers(config: TransformerConfig) -> TransformerBlockSubmodules:
    spec = get_gpt_layer_local_spec(
        config.num_moe_experts,
        moe_grouped_gemm=False,
        qk_layernorm=config.qk_layernorm,
        normalization="RMSNorm",
    )
    layer = spec.submodules
    attention = layer.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = Norm
    attention.core_attention = PackedAttention
    # Megatron's own table renames the norm before an MoE layer too, which Transformer Engine's spec does not.
    layer.sharded_state_dict_keys_map = fused_norms(bool(config.num_moe_experts))
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = Norm
    return TransformerBlockSubmodules([spec] * get_num_layers_to_build(config), layer_norm=Norm)

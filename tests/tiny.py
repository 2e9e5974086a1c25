"""Tiny random models, with a byte-level tokenizer and a chat template."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

CHAT_TEMPLATE = (
    "<s>{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
SPECIAL_TOKENS = ["<s>", "</s>", "<turn>"]
BASE_CONFIG = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 10000.0,
    "original_max_position_embeddings": 10,
    "factor": 204.8,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 4.0, 6.0, 8.0],
}


def create_gemma4_config(**overrides):
    """Head sizes differ between layer types. By default the last layer reuses the keys and values of the first."""
    options = {
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 5,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "vocab_size_per_layer_input": BASE_CONFIG["vocab_size"],
        "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0,
    }
    return tf.Gemma4TextConfig(**BASE_CONFIG, **options | overrides)


CONFIGS = {
    "llama": lambda: tf.LlamaConfig(**BASE_CONFIG),
    "qwen2": lambda: tf.Qwen2Config(**BASE_CONFIG),
    "qwen3": lambda: tf.Qwen3Config(**BASE_CONFIG, head_dim=16),
    "mistral": lambda: tf.MistralConfig(**BASE_CONFIG, sliding_window=5),
    "gemma3": lambda: tf.Gemma3TextConfig(
        **BASE_CONFIG,
        head_dim=16,
        sliding_window=5,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    ),
    "gemma2": lambda: tf.Gemma2Config(**BASE_CONFIG, head_dim=8, sliding_window=5),
    "granite": lambda: tf.GraniteConfig(
        **BASE_CONFIG, embedding_multiplier=3.0, logits_scaling=2.0, residual_multiplier=0.5, attention_multiplier=0.1
    ),
    "gemma4": lambda: create_gemma4_config(),
    "gemma4_multimodal": lambda: tf.Gemma4Config(
        text_config=create_gemma4_config(num_kv_shared_layers=0, attention_k_eq_v=True, num_global_key_value_heads=1)
    ),
    "llama_unused_window": lambda: tf.LlamaConfig(**BASE_CONFIG, sliding_window=5),
    "granite_unused_window": lambda: tf.GraniteConfig(**BASE_CONFIG, sliding_window=5),
    "llama_longrope_unused_window": lambda: tf.LlamaConfig(
        **BASE_CONFIG, sliding_window=5, rope_parameters=dict(LONGROPE)
    ),
    # This architecture applies the window through its mask only, not as an argument of the attention function.
    "qwen2_moe": lambda: tf.Qwen2MoeConfig(
        **BASE_CONFIG,
        use_sliding_window=True,
        sliding_window=5,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    ),
    "phi3_longrope": lambda: tf.Phi3Config(
        **BASE_CONFIG, original_max_position_embeddings=10, rope_parameters=dict(LONGROPE)
    ),
    "gpt2": lambda: tf.GPT2Config(
        vocab_size=264, n_embd=32, n_layer=3, n_head=4, initializer_range=0.2, bos_token_id=0, eos_token_id=1
    ),
    "hybrid": lambda: tf.Qwen3_5TextConfig(
        **BASE_CONFIG,
        head_dim=16,
        layer_types=["linear_attention", "full_attention", "linear_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
    ),
}
# Capped attention scores, recurrent layers, and RoPE frequencies that depend on the sequence length.
UNPACKED_ARCHITECTURES = {"gemma2", "hybrid", "phi3_longrope", "llama_longrope_unused_window"}


def create_model(name, seed=0):
    torch.manual_seed(seed)
    options = {"attn_implementation": "eager"} if name == "gemma2" else {}
    return tf.AutoModelForCausalLM.from_config(CONFIGS[name](), **options).eval()


def create_tokenizer():
    symbols = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠĠ", "ĊĠĠ"]
    backend = Tokenizer(models.BPE({s: i for i, s in enumerate(symbols)}, [("Ġ", "Ġ"), ("Ċ", "ĠĠ")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.add_special_tokens(SPECIAL_TOKENS)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


def save_model(directory, name="llama", seed=0):
    create_model(name, seed).save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)
    return str(directory)

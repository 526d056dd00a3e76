"""Real models and tokenizers, small enough to build in a test."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.architectures import MULTIMODAL, tiny_config

WORDS = "the film was good great fine bad awful dull and very a story plot yes no cat dog is it Human Assistant"
CHATML = (
    "{{ bos_token or '' }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 160}
LLAMA = SIZE | {"intermediate_size": 48, "num_key_value_heads": 1}
ARCHITECTURES = {
    "gpt2": lambda **more: hf.GPT2Config(**SIZE | more),
    "llama": lambda **more: hf.LlamaConfig(**LLAMA | more),
    "gpt_neo": lambda **more: hf.GPTNeoConfig(
        hidden_size=32,
        num_layers=2,
        num_heads=2,
        attention_types=[[["global", "local"], 1]],
        window_size=8,
        max_position_embeddings=160,
        **more,
    ),
    "opt": lambda **more: hf.OPTConfig(**SIZE, ffn_dim=48, word_embed_proj_dim=16, **more),
    "mamba": lambda **more: hf.MambaConfig(hidden_size=32, num_hidden_layers=2, state_size=4, **more),
    "bloom": lambda **more: hf.BloomConfig(hidden_size=32, n_layer=2, n_head=2, **more),
    "gemma2": lambda **more: hf.Gemma2Config(
        **LLAMA, head_dim=16, sliding_window=8, final_logit_softcapping=2.0, **more
    ),
    "granite": lambda **more: hf.GraniteConfig(**LLAMA, logits_scaling=4.0, **more),
    "glm": lambda **more: hf.GlmConfig(**LLAMA, head_dim=16, **more),
    "phi": lambda **more: hf.PhiConfig(**LLAMA, **more),
    "qwen3": lambda **more: hf.Qwen3Config(**LLAMA, head_dim=32, tie_word_embeddings=True, **more),
    "smollm3": lambda **more: hf.SmolLM3Config(**LLAMA, no_rope_layer_interval=2, **more),
    "olmo2": lambda **more: hf.Olmo2Config(**LLAMA, **more),
    "llama3": lambda **more: hf.LlamaConfig(
        **LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2},
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
        tie_word_embeddings=True,
        **more,
    ),
    "gemma3": lambda **more: hf.Gemma3TextConfig(
        **LLAMA, head_dim=16, sliding_window=8, layer_types=["sliding_attention", "full_attention"], **more
    ),
    "bert": lambda **more: hf.BertConfig(**SIZE | {"intermediate_size": 48} | more),
    "longformer": lambda **more: hf.LongformerConfig(**SIZE, intermediate_size=48, attention_window=8, **more),
    "bart": lambda **more: hf.BartConfig(
        d_model=32,
        max_position_embeddings=160,
        decoder_start_token_id=0,
        **{
            f"{side}_{name}": value
            for side in ("encoder", "decoder")
            for name, value in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 48))
        },
        **more,
    ),
}
ENCODERS = ("bert", "longformer", "bart")


def tokenizer(wrap="$A", chat_template=None, pad=None):
    """A byte-level BPE that knows `WORDS`. `wrap` says which special tokens it adds to a text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["</s>", "<pad>", "<s>", "<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    backend.train_from_iterator([" " + WORDS] if wrap == "$A" else [WORDS, " " + WORDS], trainer)
    backend.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 2), ("</s>", 0)])
    bos = "<s>" if "<s>" in wrap else None
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token=bos, pad_token=pad, chat_template=chat_template
    )


def letters(alphabet):
    """A tokenizer of only these letters and EOS, for problems small enough to enumerate."""
    backend = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(["</s>", *alphabet])}, []))
    backend.decoder = decoders.Fuse()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")


def save(folder, architecture="gpt2", tok=None, labels=None, seed=0, **options):
    """Save a random model with its tokenizer: a language model, an encoder or, with `labels`, a classifier."""
    if tok is None and architecture in ENCODERS:
        tok = tokenizer("<s> $A </s>", pad="<pad>")
    elif tok is None:
        tok = tokenizer("<s> $A" if architecture in ("llama", "llama3", "gemma3", "opt") else "$A")
    ids = {"eos_token_id": 0, "bos_token_id": tok.bos_token_id, "pad_token_id": tok.pad_token_id}
    # Weights as small as the usual 0.02 would hide most faults behind nearly uniform outputs.
    spread = "init_std" if architecture in ("opt", "bart") else "initializer_range"
    options = ids | {"vocab_size": len(tok), spread: 0.15} | options
    is_own = architecture in ARCHITECTURES
    config = ARCHITECTURES[architecture](**options) if is_own else tiny_config(architecture, **options)
    auto = hf.AutoModel if architecture in ENCODERS else hf.AutoModelForCausalLM
    if architecture in MULTIMODAL:
        auto = hf.AutoModelForImageTextToText
    if labels:
        config.id2label, config.label2id = dict(enumerate(labels)), {label: i for i, label in enumerate(labels)}
        auto = hf.AutoModelForSequenceClassification
    torch.manual_seed(seed)
    auto.from_config(config).save_pretrained(folder)
    tok.save_pretrained(folder)
    return str(folder)

"""Saves small seeded models, with real tokenizers, as the libraries themselves write them."""

import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

WIDTH = 32
_SIZES = {
    "bert": {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2},
    "gpt2": {"n_embd": WIDTH, "n_head": 2, "n_layer": 2},
    "roberta": {
        "hidden_size": WIDTH,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    },
    "t5": {
        "d_model": WIDTH,
        "d_ff": 64,
        "d_kv": 16,
        "num_heads": 2,
        "num_layers": 2,
        "num_decoder_layers": 1,
    },
}


def network(folder, like, *, dtype="float32", shard_size="1GB"):
    """Saves a narrow network of the same class as the hub's model `like`, and that model's tokenizer."""
    config = transformers.AutoConfig.from_pretrained(like)
    config.update({**_SIZES[config.model_type], "initializer_range": 0.2})
    torch.manual_seed(0)
    model = getattr(transformers, config.architectures[0])(config).to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = transformers.AutoTokenizer.from_pretrained(like)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.save_pretrained(folder)


def sentence_model(folder, base, pooling, layers=(), *, transformer=None, dtype="float32", **options):
    """`layers` has "normalize", or a dense layer's width, activation and whether it has a bias."""
    torch.manual_seed(0)
    steps = [modules.Transformer(base, **transformer or {}), modules.Pooling(WIDTH, pooling)]
    width = WIDTH * len(pooling)
    for layer in layers:
        if layer == "normalize":
            steps.append(modules.Normalize())
        else:
            steps.append(modules.Dense(width, layer[0], layer[2], getattr(torch.nn, layer[1])()))
            width = layer[0]
    model = SentenceTransformer(modules=steps, device="cpu", **options).to(getattr(torch, dtype))
    model.save(folder, create_model_card=False)

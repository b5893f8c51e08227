"""The layers of the corpus's ds3d-* runs, under Megatron-DeepSpeed's names. Activations are [batch, position, hidden].

`spec` is the `config.spec` of a case. Its family is "llama", "bloom" or "moe".
"""

from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from on_deepspeed.tensor_parallel import TP, ColumnLinear, Enter, RowLinear, VocabEmbedding


def padded_vocab(spec):
    return spec.vocab + -spec.vocab % (spec.vocab_multiple * TP.size)


def norm(spec):
    return (nn.RMSNorm if spec.family == "llama" else nn.LayerNorm)(spec.hidden, eps=1e-5)


def rotate(x):
    half = x.shape[-1] // 2
    angle = torch.outer(torch.arange(x.shape[-2]), 1e4 ** -(torch.arange(half) / half))
    cos, sin, a, b = angle.cos().to(x.dtype), angle.sin().to(x.dtype), x[..., :half], x[..., half:]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Embedding(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.word_embeddings = VocabEmbedding(padded_vocab(spec), spec.hidden)
        self.word_embeddings.norm = norm(spec) if spec.family == "bloom" else nn.Identity()

    @property
    def word_embeddings_weight(self):
        return self.word_embeddings.weight

    def forward(self, ids):
        return self.word_embeddings.norm(self.word_embeddings(ids))

    def logits(self, x):
        return F.linear(Enter.apply(x), self.word_embeddings.weight)


class Attention(nn.Module):
    """Causal attention whose fused rows go q..q k v, one key/value head after another."""

    def __init__(self, spec):
        super().__init__()
        self.spec, self.width, bias = spec, spec.hidden // spec.heads, spec.family != "llama"
        self.query_key_value = ColumnLinear(spec.hidden, (spec.heads + 2 * spec.kv_heads) * self.width, bias)
        self.dense = RowLinear(spec.hidden, spec.hidden, bias)

    def forward(self, x):
        share, length = self.spec.heads // self.spec.kv_heads, x.shape[1]
        groups = self.query_key_value(x).unflatten(-1, (-1, share + 2, self.width)).split([share, 1, 1], 3)
        q, k, v = (part.expand(-1, -1, -1, share, -1).flatten(2, 3).transpose(1, 2) for part in groups)
        bias = torch.full((length, length), -torch.inf).triu(1)
        if self.spec.family == "bloom":  # ALiBi: the slope depends on the head's global number
            heads = torch.arange(q.shape[1]) + TP.rank * q.shape[1] + 1
            bias = bias + 2 ** (-8 * heads / self.spec.heads)[:, None, None] * torch.arange(length)
        else:
            q, k = rotate(q), rotate(k)
        scores = (q @ k.mT).float() / self.width**0.5 + bias
        return self.dense((scores.softmax(-1).to(x.dtype) @ v).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.gated, self.gelu = spec.family == "llama", nn.GELU()
        blocks = 2 if self.gated else 1
        self.dense_h_to_4h = ColumnLinear(spec.hidden, blocks * spec.ffn, not self.gated, blocks)
        self.dense_4h_to_h = RowLinear(spec.ffn, spec.hidden, not self.gated)

    def forward(self, x):
        x = self.dense_h_to_4h(x)
        if not self.gated:
            return self.dense_4h_to_h(self.gelu(x))
        gate, up = x.chunk(2, -1)
        return self.dense_4h_to_h(F.silu(gate) * up)


class TransformerLayer(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.input_layernorm = norm(spec)
        self.self_attention = Attention(spec)
        self.post_attention_layernorm = norm(spec)
        self.mlp = MLP(spec)

    def attend(self, x):
        return x + self.self_attention(self.input_layernorm(x))

    def forward(self, x):
        x = self.attend(x)
        return x + self.mlp(self.post_attention_layernorm(x))


class Head(nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.lm_head = ColumnLinear(spec.hidden, padded_vocab(spec), bias=False)

    def forward(self, x):
        return self.lm_head(x)


def bloom_logits(spec, weights_file, tokens):
    """Return the logits of a BLOOM case's layers, whole on one rank, with its true weights and BLOOM's own GELU."""
    spec, weights, x = SimpleNamespace(**spec), load_file(weights_file), torch.tensor(tokens)
    spec.vocab_multiple *= spec.tp  # keeps the run's padding
    embedding, blocks = Embedding(spec), {3 + number: TransformerLayer(spec) for number in range(spec.layers)}
    for block in blocks.values():
        block.mlp.gelu.approximate = "tanh"
    for prefix, layer in {"tied_modules.embed": embedding, **blocks, 4 + spec.layers: norm(spec)}.items():
        layer.load_state_dict({key: weights[f"{prefix}.{key}"] for key in layer.state_dict()})
        x = layer(x)
    return embedding.logits(x).detach()

"""A model with DeepSpeed's mixture-of-experts layers."""

import re

import torch.distributed as dist
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import nn

from on_deepspeed import engines
from on_deepspeed.layers import TransformerLayer, norm
from on_deepspeed.tensor_parallel import cross_entropy


class Mixture(nn.Module):
    """A transformer whose even layers have experts, so that the number in an expert file's name is not its layer's."""

    def __init__(self, spec):
        super().__init__()
        self.spec = spec
        self.word_embeddings = nn.Embedding(spec.vocab, spec.hidden)
        self.layers = nn.ModuleList(TransformerLayer(spec) for _ in range(spec.layers))
        for layer in self.layers[::2]:
            layer.mlp = MoE(spec.hidden, layer.mlp, spec.experts, spec.ep, drop_tokens=False, use_rts=False)
        self.final_layernorm = norm(spec)
        self.lm_head = nn.Linear(spec.hidden, spec.vocab, bias=False)

    def forward(self, tokens):
        x, imbalance = self.word_embeddings(tokens[:, :-1]), 0.0
        for layer in self.layers:
            if isinstance(layer.mlp, MoE):
                x = layer.attend(x)
                update, penalty, _ = layer.mlp(layer.post_attention_layernorm(x))
                x, imbalance = x + update, imbalance + penalty
            else:
                x = layer(x)
        return cross_entropy(self.lm_head(self.final_layernorm(x)), tokens[:, 1:], self.spec.vocab) + 0.01 * imbalance

    loss = forward

    def groups(self):
        return split_params_into_different_moe_groups_for_optimizer(engines.decay_groups(self))

    def whole_names(self):
        """Yield each parameter under a name that numbers the experts of all ranks."""
        first = dist.get_rank() % self.spec.ep * (self.spec.experts // self.spec.ep)
        for name, parameter in self.named_parameters():
            yield re.sub(r"(?<=deepspeed_experts\.)\d+", lambda number: str(first + int(number[0])), name), parameter

    def train_step(self, engine, tokens):
        return engines.train_step(engine, engine(tokens))

"""Resume the corpus's data-parallel runs (ds-*) under ZeRO."""

import peft
import torch
import torch.distributed as dist
from common import gather
from torch import nn
from transformers import GPT2LMHeadModel, LlamaForCausalLM

from on_deepspeed import engines

VOCAB = 67
SIZES = {"hidden_size": 25, "num_hidden_layers": 2, "num_attention_heads": 5, "max_position_embeddings": 16}
MODELS = {
    "gpt2": (GPT2LMHeadModel, {"n_inner": 37}),
    "llama": (LlamaForCausalLM, {"intermediate_size": 37, "num_key_value_heads": 1, "head_dim": 4}),
}


class ConvNet(nn.Module):
    """A model with BatchNorm statistics, integer and boolean buffers, and a parameter of no dimensions."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.embed = nn.Embedding(VOCAB, 19)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(19, 19, 3, padding=1), nn.BatchNorm2d(19), nn.GELU()) for _ in range(2)
        )
        self.head = nn.Linear(19, VOCAB)
        self.register_buffer("keep", torch.ones(19, dtype=torch.bool))
        self.register_buffer("tokens_seen", torch.tensor(0))
        self.register_buffer("scratch", torch.ones(3), persistent=False)

    def forward(self, input_ids, labels):
        x = (self.embed(input_ids) * self.keep).transpose(1, 2).unflatten(2, (2, -1))
        for block in self.blocks:
            x = x + block(x)
        logits = self.head(x.flatten(2).transpose(1, 2)) * self.temperature
        return (nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten()),)


def build(spec):
    if (name := spec.get("model", "llama")) == "convnet":
        return ConvNet()
    kind, sizes = MODELS[name]
    model = kind(kind.config_class(**SIZES, **sizes, vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, use_cache=False))
    return peft.get_peft_model(model, peft.LoraConfig(r=3, task_type="CAUSAL_LM")) if spec.get("lora") else model


def working_copy(tensor):
    if hasattr(tensor, "ds_id"):  # stage 3: join the ranks' own pieces, and leave DeepSpeed's cache alone
        return torch.cat(gather(tensor.ds_tensor.detach().clone()))[: tensor.ds_numel].view(tensor.ds_shape)
    return tensor.detach().clone()


def held_by(engine):
    """Return the engine's tensors. One that is not trained is its own master, and a tied one has its moments once."""
    engines.link_moments(engine)
    states, owners = {}, dict(engine.module.named_parameters())
    for name, tensor in engine.module.state_dict(keep_vars=True).items():
        working = working_copy(tensor)
        trained = engines.optimizer_states(tensor) if tensor.requires_grad else {"masters": working}
        states[name] = {"working": working} | (trained if name in owners else {"masters": trained["masters"]})
    return engines.report(states) | {"steps": engines.step_counts(engine)}


def group_settings(engine):
    return [(group["lr"], group["weight_decay"]) for group in engine.optimizer.optimizer.param_groups]


def resume(folder, spec, config):
    """Return what the engine holds after the load, and under "next" what it holds one step later."""
    torch.manual_seed(1)  # the run started from seed 0
    model = build(spec).bfloat16().train()
    engine = engines.start(model, engines.decay_groups(model), config, folder)
    fresh = group_settings(engine)
    engines.load(engine, folder)
    held = held_by(engine) | {"settings": group_settings(engine), "fresh_settings": fresh}
    tokens = torch.randint(3, VOCAB, (2, 8), generator=torch.manual_seed(dist.get_rank()))
    loss = engines.train_step(engine, engine(input_ids=tokens, labels=tokens)[0])
    return held | {
        "buffers": [name for name, _ in model.named_buffers()],
        "trained": [name for name, p in model.named_parameters() if p.requires_grad],
        "next": held_by(engine) | {"loss": loss},
    }

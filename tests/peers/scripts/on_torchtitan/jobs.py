"""Tiny models from torchtitan's own builders, saved and loaded by its checkpoint manager."""

import torch
import tyro
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer.dcp import CheckpointManager
from torchtitan.components.optimizer.lr_scheduler import LRSchedulersContainer
from torchtitan.components.optimizer.optimizer import default_adamw
from torchtitan.config import ConfigManager, ParallelismConfig
from torchtitan.config.manager import custom_registry
from torchtitan.models import deepseek_v3, gpt_oss, llama3, qwen3
from torchtitan.models.common import ComplexRoPE, CosSinRoPE, Embedding, Linear, RMSNorm

VOCAB, DIM = 24, 16
ATTENTION = {"n_layers": 2, "dim": DIM, "attn_backend": "flex"}
GROUPED = ATTENTION | {"n_heads": 4, "n_kv_heads": 2}
EXPERTS = {"num_experts": 4, "top_k": 2, "moe_comm_backend": "standard"}
YARN = {"max_seq_len": 64, "scaling": "yarn"}


def llama():
    rope = ComplexRoPE.Config(dim=4, max_seq_len=64, theta=500000, scaling="llama")
    return llama3.Llama3Model, llama3._build_llama3_layers(**GROUPED, hidden_dim=12, rope=rope), {}


def qwen3_tied():
    rope = CosSinRoPE.Config(dim=6, max_seq_len=64, theta=1e6)
    layers = qwen3._build_qwen3_layers(**GROUPED, head_dim=6, hidden_dim=12, rope=rope)
    return qwen3.Qwen3Model, layers, {"norm": qwen3._qwen3_norm(DIM), "enable_weight_tying": True}


def qwen3_moe():
    rope = CosSinRoPE.Config(dim=6, max_seq_len=64, theta=1e6)
    layers = qwen3._build_qwen3_moe_layers(**GROUPED, **EXPERTS, head_dim=6, moe_hidden_dim=8, rope=rope)
    return qwen3.Qwen3Model, layers, {"norm": qwen3._qwen3_norm(DIM)}


def deepseek(prediction_layers=0):
    sizes = {"n_dense_layers": 1, "n_heads": 2, "q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 2}
    sizes |= {"qk_rope_head_dim": 4, "v_head_dim": 3, "dense_hidden_dim": 12, "moe_hidden_dim": 4, "num_experts": 16}
    router = {"top_k": 2, "score_func": "sigmoid", "num_expert_groups": 8, "num_limited_groups": 4}
    router = {f"router_{key}": one for key, one in (router | {"route_scale": 2.5, "route_norm": True}).items()}
    rest = {"mscale": 1.0, "num_shared_experts": 2, "moe_comm_backend": "standard"}
    rope = ComplexRoPE.Config(dim=4, rope_factor=40.0, **YARN)
    layers = deepseek_v3._build_dsv3_layers(
        **ATTENTION, **sizes, **router, **rest, non_blocking_capacity_factor=None, rope=rope
    )
    for layer in layers:
        layer.attention.q_norm.eps = layer.attention.kv_norm.eps = 1e-6  # transformers takes no other
    extra = deepseek_v3._build_mtp_layers(layers[-1], dim=DIM, num_mtp_layers=prediction_layers)
    return deepseek_v3.DeepSeekV3Model, layers, {"mtp_layers": extra}


def gpt_oss_():
    rope = CosSinRoPE.Config(dim=4, theta=150000.0, rope_factor=32, truncate=False, **YARN)
    layers = gpt_oss._build_gptoss_layers(**ATTENTION, **EXPERTS, hidden_dim=DIM, load_balance_coeff=1e-3, rope=rope)
    for number, layer in enumerate(layers):  # that builder always gives 64 heads
        sizes = {"dim": DIM, "n_heads": 4, "n_kv_heads": 2, "head_dim": 4, "attn_backend": "flex", "rope": rope}
        window = layer.attention.sliding_window_size
        layer.attention = gpt_oss._make_gptoss_attn_config(**sizes, layer_id=number, sliding_window_size=window)
    return gpt_oss.GptOssModel, layers, {}


MODELS = {"llama": llama, "qwen3": qwen3_tied, "qwen3_moe": qwen3_moe, "deepseek_v3": deepseek, "gpt_oss": gpt_oss_}
MODELS["deepseek_mtp"] = lambda: deepseek(prediction_layers=1)


class Training:
    """A model with its optimizer and schedule. Like torchtitan's trainer, it is saved as `train_state`."""

    def __init__(self, kind, seed):
        torch.manual_seed(seed)
        model, layers, rest = MODELS[kind]()
        ends = {
            "tok_embeddings": Embedding.Config(num_embeddings=VOCAB, embedding_dim=DIM),
            "norm": RMSNorm.Config(normalized_shape=DIM),
            "lm_head": Linear.Config(in_features=DIM, out_features=VOCAB),
        }
        self.model, self.step = model.Config(dim=DIM, vocab_size=VOCAB, layers=layers, **ends | rest).build(), 0
        for name, tensor in [*self.model.named_parameters(), *self.model.named_buffers()]:
            if tensor.requires_grad or (name.endswith("expert_bias_E") and kind.startswith("deepseek")):
                tensor.data.normal_(float("norm" in name), 0.3)
        if torch.distributed.get_world_size() > 1:
            fully_shard(self.model)
        self.optimizers = default_adamw(1e-2).build(model_parts=[self.model])
        schedule = LRSchedulersContainer.Config(warmup_steps=2)
        self.schedulers = schedule.build(optimizers=self.optimizers, training_steps=10)

    def state_dict(self):
        return {"step": self.step, "ntokens_seen": 0}

    def load_state_dict(self, state):
        self.step = state["step"]

    def manager(self, config):
        parts = {"model_parts": [self.model], "optimizers": self.optimizers, "lr_schedulers": self.schedulers}
        return config.build(**parts, dataloader={"seen": 0}, states={"train_state": self}, sd_adapter=None)

    def save(self, folder, step):
        config = CheckpointManager.Config(enable=True, folder=folder, keep_latest_k=0, last_save_model_only=not step)
        self.manager(config).save(step, last_step=True)

    def logits(self, tokens):
        tokens = torch.as_tensor(tokens)
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        logits = self.model(tokens, positions=positions, attention_masks=self.model.get_attention_masks(positions))
        return logits if torch.is_tensor(logits) else logits[0]

    def train(self, steps):
        losses = []
        for _ in range(steps):
            tokens = torch.randint(VOCAB, (2, 9), generator=torch.Generator().manual_seed(self.step))
            loss = torch.nn.functional.cross_entropy(self.logits(tokens[:, :-1]).mT, tokens[:, 1:])
            loss.backward()
            self.optimizers.step()
            self.optimizers.zero_grad()
            self.schedulers.step()
            self.step += 1
            losses.append(loss.item())
        return losses

    def outcome(self, tokens, steps):
        with torch.no_grad():
            logits = self.logits(tokens)
        return {"step": self.step, "logits": logits, "losses": self.train(steps)}


def save(kind, folder, tokens, steps):
    """Save step-`steps` in `folder`, and return its logits and the next losses. Step 0 has the model alone."""
    run = Training(kind, seed=0)
    run.train(steps)
    run.save(folder, steps)
    return run.outcome(tokens, steps)


def load(kind, flags, tokens, steps=0):
    """Start another model with these flags of torchtitan's command line, and return the same."""

    def parsed(checkpoint: CheckpointManager.Config, parallelism: ParallelismConfig):
        return checkpoint

    ConfigManager()  # registers its spelling of lists
    run = Training(kind, seed=1)
    assert run.manager(tyro.cli(parsed, args=flags, registry=custom_registry)).load()
    return run.outcome(tokens, steps)

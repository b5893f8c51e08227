"""Make one release's cases of torchtitan.tar.xz: `python make_torchtitan.py RELEASE OUT`, in the peers' environment.

That release and its pure-Python dependencies must be on PYTHONPATH, unless it is 0.3.0, which the peers have.
"""

import importlib
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import torch._inductor.compile_fx
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.nn.attention import flex_attention

TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2, 6, 5, 23, 8]])
VOCAB, DIM = 24, 16
ADAPTERS = {"llama3": "Llama3", "qwen3": "Qwen3", "deepseek_v3": "DeepSeekV3", "gpt_oss": "GptOss"}
HEADS = {"n_heads": 4, "n_kv_heads": 2}
LATENT = {"n_dense_layers": 1, "n_heads": 2, "q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 2}
LATENT |= {"qk_rope_head_dim": 4, "v_head_dim": 3}
GROUPS = {"num_expert_groups": 8, "num_limited_groups": 4, "route_scale": 2.5, "route_norm": True, "top_k": 2}


def package_of(kind):
    return {"llama": "llama3", "qwen3_moe": "qwen3"}.get(kind, kind)


def exported(kind, config, tensors, inside=""):
    module = importlib.import_module(f"torchtitan.models.{package_of(kind)}.{inside}state_dict_adapter")
    adapter = getattr(module, f"{ADAPTERS[package_of(kind)]}StateDictAdapter")(config, None)
    return {name: tensor.detach().contiguous().clone() for name, tensor in adapter.to_hf(dict(tensors)).items()}


def dense_attention(q, k, v, *, block_mask, scale, **_):
    k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    seen = flex_attention.create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], q.shape[2], "cpu")
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1) @ v, scores.logsumexp(-1)


def grouped_product(rows, weights, offs):
    return torch.cat([own @ weight for own, weight in zip(rows.tensor_split(offs.tolist()), weights, strict=False)])


def import_without(*absent):
    """Import torchtitan's models, with stand-ins for the packages that only a GPU or a data loader needs."""
    sys.modules |= {name: MagicMock() for name in ("triton", "triton.language", *absent)}
    for package in ADAPTERS:
        importlib.import_module(f"torchtitan.models.{package}")
    del sys.modules["triton"], sys.modules["triton.language"]


def save(out, kind, model, config, logits, inside=""):
    torch.manual_seed(0)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.requires_grad or ("expert_bias" in name and kind == "deepseek_v3"):
            tensor.data.normal_(float("norm" in name), 0.3)
    dcp.save(model.state_dict(), checkpoint_id=out / "step-0", no_dist=True)
    with torch.no_grad():
        save_file({"logits": logits(model).view(1, -1, VOCAB)}, out / "logits.safetensors")
    if out.name != "0.2.2-gpt_oss":
        save_file(exported(kind, config, model.state_dict(), inside), out / "exported.safetensors")


def older(out):
    import_without(
        "torchtitan.components.dataloader", "torchtitan.hf_datasets.text_datasets", "torch.utils.tensorboard"
    )
    from torchtitan.models import attention, deepseek_v3, gpt_oss, llama3, qwen3
    from torchtitan.models.moe import MoEArgs

    def experts(**own):
        return MoEArgs(**{"score_before_experts": False, "use_grouped_mm": False, "top_k": 2} | own)

    def logits(model):
        is_masked = isinstance(model, gpt_oss.GptOssModel)
        return model(TOKENS, attention_masks=model.get_attention_masks(TOKENS, MagicMock()) if is_masked else None)

    patch.object(torch, "histc", lambda chosen, bins, **_: chosen.bincount(minlength=bins)).start()
    attention.FlexAttentionWrapper.forward = staticmethod(dense_attention)
    sizes = {"dim": DIM, "n_layers": 2, "vocab_size": VOCAB, "max_seq_len": 8192}
    softmax = {"num_experts": 4, "num_shared_experts": 0, "score_func": "softmax", "route_norm": True}
    llama = llama3.TransformerModelArgs(**sizes, **HEADS, multiple_of=4, ffn_dim_multiplier=0.25, rope_theta=5e5)
    qwen = qwen3.Qwen3ModelArgs(**sizes, **HEADS, head_dim=6, moe_enabled=True, moe_inter_dim=8)
    deepseek = deepseek_v3.DeepSeekV3ModelArgs(**sizes, **LATENT, inter_dim=12, moe_inter_dim=4)
    gpt = gpt_oss.GptOssModelArgs(**sizes, **HEADS, head_dim=12, moe_inter_dim=DIM)
    deepseek.moe_impl = "standard"
    qwen.moe_args, gpt.moe_args = experts(**softmax), experts(**softmax, gate_bias=True)
    deepseek.moe_args = experts(num_experts=16, num_shared_experts=2, **GROUPS)
    for kind, model, config in [
        ("llama", llama3.Transformer, llama),
        ("qwen3_moe", qwen3.Qwen3Model, qwen),
        ("deepseek_v3", deepseek_v3.DeepSeekV3Model, deepseek),
        ("gpt_oss", gpt_oss.GptOssModel, gpt),
    ]:
        save(out / f"0.2.2-{kind}", kind, model(config).float(), config, logits, "model.")


def current(out):
    sys.path.append(str(Path(__file__).parents[1] / "peers/scripts"))
    from on_torchtitan import jobs

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    for kind, steps in {"llama": 2, "qwen3": 2, "qwen3_moe": 0}.items():
        folder, run = out / f"0.3.0-{kind}", jobs.Training(kind, seed=0)
        run.train(steps)
        run.save(str(folder), steps)
        weights, config = run.model.state_dict(), run.model.config
        save_file(exported(kind, config, weights), folder / "exported.safetensors")
        if kind == "llama":  # the model's own hook takes the fused QKV apart
            for parameter in run.model.parameters():
                parameter.data = run.optimizers.optimizers[0].state[parameter]["exp_avg"]
            save_file(exported(kind, config, run.model.state_dict()), folder / "exp_avg.safetensors")


def newer(out):
    import_without("torchtitan.models.common.dist_moe.runtime")
    from torchtitan.models import common
    from torchtitan.models.deepseek_v3 import flavors as deepseek_v3
    from torchtitan.models.gpt_oss import flavors as gpt_oss
    from torchtitan.models.llama3 import flavors as llama3
    from torchtitan.models.qwen3 import flavors as qwen3

    def attention(*arguments, **options):
        result, lse = dense_attention(*arguments, **options)
        return result, MagicMock(lse=lse)

    def logits(model):
        positions = torch.arange(TOKENS.shape[1])
        result = model.eval()(TOKENS[0], positions, model._get_attention_metadata(positions))
        return result if torch.is_tensor(result) else result[0]

    common.attention.FlexInnerAttention.compiled_flex_attn = staticmethod(attention)
    patch.object(torch, "_grouped_mm", grouped_product).start()
    patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor).start()
    each, context = {"dim": DIM, "attn_backend": "flex", "enable_sp": False}, {"max_context_length": 64}
    dense = each | {"n_layers": 2}
    routed = dense | {"enable_ep": False, "num_experts": 4, "top_k": 2}
    rope = common.ComplexRoPE.Config(dim=4, theta=500000, scaling="llama", **context)
    llama = llama3._build_llama3_layers(**dense, **HEADS, hidden_dim=12, rope=rope)
    rope = common.CosSinRoPE.Config(dim=6, theta=1e6, **context)
    qwen = qwen3._build_qwen3_moe_layers(**routed, **HEADS, head_dim=6, moe_hidden_dim=8, rope=rope)
    deepseek = deepseek_v3._build_dsv3_layers(
        **dense | LATENT | {f"router_{key}": one for key, one in GROUPS.items()},
        dense_hidden_dim=12,
        moe_hidden_dim=4,
        num_experts=16,
        num_shared_experts=2,
        mscale=1.0,
        router_score_func=common.Sigmoid.Config(),
        rope=common.ComplexRoPE.Config(dim=4, rope_factor=40.0, scaling="yarn", **context),
        enable_ep=False,
    )
    rope = common.CosSinRoPE.Config(dim=4, theta=150000.0, rope_factor=32, truncate=False, scaling="yarn", **context)
    gpt = gpt_oss._build_gptoss_layers(**routed, hidden_dim=DIM, load_balance_coeff=None, rope=rope)
    for number, layer in enumerate(gpt):  # that builder always gives 64 heads
        own = {"layer_id": number, "sliding_window_size": layer.attention.sliding_window_size}
        layer.attention = gpt_oss._make_gptoss_attn_config(**each, **HEADS, **own, head_dim=4, rope=rope)
    for kind, model, layers, eps in [
        ("llama", llama3.Llama3Model, llama, 1e-5),
        ("qwen3_moe", qwen3.Qwen3Model, qwen, 1e-6),
        ("deepseek_v3", deepseek_v3.DeepSeekV3Model, deepseek, 1e-6),
        ("gpt_oss", gpt_oss.GptOssModel, gpt, 1e-5),
    ]:
        ends = {
            "tok_embeddings": common.Embedding.Config(num_embeddings=VOCAB, embedding_dim=DIM),
            "norm": common.RMSNorm.Config(normalized_shape=DIM, eps=eps),
            "lm_head": common.Linear.Config(in_features=DIM, out_features=VOCAB),
        }
        config = model.Config(dim=DIM, vocab_size=VOCAB, layers=layers, **ends, **context)
        save(out / f"0.4.0-{kind}", kind, config.build(), config, logits)


if __name__ == "__main__":
    {"0.2.2": older, "0.3.0": current, "0.4.0": newer}[sys.argv[1]](Path(sys.argv[2]))

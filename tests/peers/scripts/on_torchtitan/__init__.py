"""Jobs for torchtitan. Importing this package puts it on the path, and lets it run on a CPU."""

import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import torch
import torch._inductor.compile_fx
import torch.nn.attention.flex_attention  # torch must look for Triton before the stand-in is there

sys.path.append(str(Path(sys.prefix) / "torchtitan"))
sys.modules |= dict.fromkeys(["triton", "triton.language"], MagicMock())  # for kernels that only a GPU runs

from torchtitan.models import deepseek_v3, gpt_oss, llama3, qwen3  # noqa: E402, F401
from torchtitan.models.common import attention, moe  # noqa: E402

del sys.modules["triton"], sys.modules["triton.language"]


def dense_attention(q, k, v, *, block_mask, scale, **_):
    """Compute what flex_attention does, which has no backward pass on a CPU."""
    k, v = (one.repeat_interleave(q.shape[1] // k.shape[1], 1) for one in (k, v))
    seen = torch.nn.attention.flex_attention.create_mask(block_mask.mask_mod, len(q), 1, q.shape[2], q.shape[2], "cpu")
    scores = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).masked_fill(~seen, -torch.inf)
    return scores.softmax(-1) @ v, MagicMock(lse=scores.logsumexp(-1))


def grouped_product(_, *, A, B_t, offs):
    return torch.cat([rows @ weight for rows, weight in zip(A.tensor_split(offs.tolist()), B_t, strict=False)])


attention.FlexAttention.compiled_flex_attn = staticmethod(dense_attention)
moe.GroupedExperts._grouped_mm = grouped_product
patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor).start()  # its experts round, which would hide mistakes

"""Which tensors a cast must leave alone: the parts of a quantised weight, and what frameworks keep in fp32."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ckptlab.core.index import CheckpointIndex
from ckptlab.models.config import saved_config

CODES = re.compile(r"(.*)\.(weight|qweight|weight_packed)")
CODE_DTYPES = re.compile(r"float[48]_.*|u?int(8|16|32)")
# bitsandbytes saves its scales under the weight's own name, and may store the 4-bit codes in a float's dtype.
BITSANDBYTES = re.compile(r"(.*)\.weight\.(absmax|quant_map|quant_state\..*)")
SCALE = re.compile(r".*[._]scale_inv|.*\.(weight|input|output|[qkv]|kv)(_global)?_scale(_2|_ub)?")
DECODES = re.compile(r".*(scales?|zeros?|zero_point|shift|codebooks|amax)(_\w+)?")  # where it lies beside codes
ROUTER = re.compile(r"(.*\.(?:mlp|ffn|\w*moe|feed_forward)\.)(router\.)?gate\.(weight|bias)")
ROUTER_BIAS = re.compile(r"(.*\.|)(e_score_correction_bias|expert_bias)")

# transformers' model types that keep parameters in fp32 and may have no such bias to show it, by the training dtype.
KEEP_FP32 = {"bfloat16": r"deepseek_.*", "float16": r"deepseek_.*|u?m?t5|gpt_oss|rwkv|blip-2|instructblip.*"}


def may_keep_fp32(names: Iterable[str], model_type: object, dtype: str) -> bool:
    """Say whether this looks like a model of which transformers keeps some parameters in fp32."""
    return bool(fp32_names(names) or re.fullmatch(KEEP_FP32.get(dtype, ""), str(model_type)))


def fp32_names(names: Iterable[str]) -> set[str]:
    """Return the names that frameworks keep in fp32: a router's bias, and in transformers the weight beside it.

    The bias parts scores that differ by less than 16 bits can hold, so rounding it sends tokens to other experts.
    """
    biases = [match for name in names if (match := ROUTER_BIAS.fullmatch(name))]
    return {match[0] for match in biases} | {f"{match[1]}weight" for match in biases if match[1].endswith("gate.")}


def router_names(index: CheckpointIndex) -> set[str]:
    """Return `fp32_names`, and the other parts of the routers of a model that has such names or is DeepSeek's."""
    names, model_type = index.table.by_name, saved_config(index).get("model_type")
    found = fp32_names(names)
    is_kept = any("e_score" in name for name in found) or re.fullmatch(KEEP_FP32["bfloat16"], str(model_type))
    return found | {name for name in names if (is_kept or name.endswith(".ffn.gate.bias")) and ROUTER.fullmatch(name)}


def quantised_names(index: CheckpointIndex) -> set[str]:
    """Return the names of the codes of quantised weights, and of the scales and tables that decode them."""
    infos, modules, method = index.table.tensors, set[str](), saved_config(index).get("quantization_config")
    packs_columns = isinstance(method, Mapping) and bool(method.get("load_in_4bit") or method.get("_load_in_4bit"))
    for info in infos:
        is_packed = CODE_DTYPES.fullmatch(info.dtype) or (packs_columns and info.shape[1:] == (1,))
        if match := (is_packed and CODES.fullmatch(info.name)) or BITSANDBYTES.fullmatch(info.name):
            modules.add(match[1])
    coded = {_module(info.name) for info in infos if CODE_DTYPES.fullmatch(info.dtype)} - {None}
    return {
        name
        for name in index.table.by_name
        if SCALE.fullmatch(name)
        or (
            (coded or modules)
            and ((module := _module(name)) in modules or (module in coded and DECODES.fullmatch(name)))
        )
    }


def _module(name: str) -> str | None:
    """Return the module that holds a tensor. A bias is a plain number, even in a quantised module."""
    return None if name.endswith(".bias") else re.sub(r"\.weight\..*|\.[^.]*$", "", name, count=1)

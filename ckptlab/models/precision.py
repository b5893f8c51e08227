"""Which tensors a cast must leave alone: the parts of a quantised weight, and what frameworks keep in fp32."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from weakref import WeakKeyDictionary

from ckptlab.core.index import CheckpointIndex
from ckptlab.core.regions import Shape
from ckptlab.core.table import Table
from ckptlab.models.config import saved_config
from ckptlab.models.quantised import activation_scales, decoding_names, quantised_weights
from ckptlab.view.expressions import Expression, Stored
from ckptlab.view.tiles import Blockwise, Tiled

CODES = re.compile(r"(.*)\.(weight|qweight|weight_packed)")
CODE_DTYPES = re.compile(r"float[48]_.*|u?int(8|16|32)")
# bitsandbytes saves its scales under the weight's own name, and may store the 4-bit codes in a float's dtype.
BITSANDBYTES = re.compile(r"(.*)\.weight\.(absmax|quant_map|quant_state\..*)")
SCALE = re.compile(r".*[._]scale_inv|.*\.(weight|input|output|[qkv]|kv)(_global)?_scale(_2|_ub)?")
DECODES = re.compile(r".*(scales?|zeros?|zero_point|shift|codebooks|amax)(_\w+)?")  # where it lies beside codes
ROUTER = re.compile(r"(.*\.(?:mlp|ffn|\w*moe|feed_forward)\.)(router\.)?gate\.(weight|bias)")
ROUTER_BIAS = re.compile(r"(.*\.|)(e_score_correction_bias|expert_bias)")
PROJECTION = re.compile(
    r".*\.[0-9]+\.(.*\.)?(\w*proj\w*|w[123qkvo]|wq_[ab]|wkv_[ab]|fc[12]|dense(_\w+)?|query_key_value)\.weight"
)
# Published FP8 models leave these plain: other towers, routers, narrow gates, and DeepSeek's extra head. GPT-2's are
# no linear layers to transformers.
STAYS_PLAIN = re.compile(
    r"(^|\.)(\w*(vision|visual|audio|projector|router|embed)\w*|gate|eh_proj|weights_proj|in_proj_(a|b|ba)|c_proj)\."
)

# transformers' model types that keep parameters in fp32 and may have no such bias to show it, by the training dtype.
KEEP_FP32 = {"bfloat16": r"deepseek_.*", "float16": r"deepseek_.*|u?m?t5|gpt_oss|rwkv|blip-2|instructblip.*"}
_QUANTISED: WeakKeyDictionary[Table, set[str]] = WeakKeyDictionary()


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


def is_projection(name: str, shape: Shape) -> bool:
    """Tell whether this is a matrix of a block that published FP8 models quantise."""
    return len(shape) == 2 and all(shape) and bool(PROJECTION.fullmatch(name)) and not STAYS_PLAIN.search(name)


def is_quantised(tensor: Expression) -> bool:
    """Tell whether a tensor is made of codes, or of the scales and tables that decode them, and not of real values."""
    while tensor.inputs and not isinstance(tensor, Tiled | Blockwise):
        tensor = tensor.inputs[0]
    return isinstance(tensor, Stored) and tensor.name in quantised_names(tensor.index)


def quantised_names(index: CheckpointIndex) -> set[str]:
    """Return the names of the codes of quantised weights, and of the scales and tables that decode them."""
    if index.table not in _QUANTISED:
        known = {*quantised_weights(index), *decoding_names(index), *activation_scales(index)}
        _QUANTISED[index.table] = known | _look_quantised(index)
    return _QUANTISED[index.table]


def _look_quantised(index: CheckpointIndex) -> set[str]:
    """Return the names that look like parts of quantised weights, whatever their scheme."""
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

"""The flags with which Megatron-LM's pretrain_gpt.py builds an imported model, and loads it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckptlab.formats.megatron.target import MegatronTarget
from ckptlab.models.config import token_ids

# What Megatron works out by itself, or reads from the checkpoint.
NO_FLAG = (
    *("data_parallel_size", "world_size", "context_parallel_size", "use_dist_ckpt", "no_save_optim", "no_save_rng"),
    *("consumed_train_samples", "vocab_size", "make_vocab_size_divisible_by", "dist_ckpt_optim_fully_reshardable"),
)
ONLY_IN_CODE = ("beta_fast", "beta_slow")  # of latent attention's YaRN: no release has flags for them
OF_EXPERTS = ("expert_model_parallel_size", "expert_tensor_parallel_size")
SPELLINGS = {"layernorm_epsilon": "norm_epsilon", "layernorm_zero_centered_gamma": "apply_layernorm_1p"}
# The flag that switches off an argument which is on by default.
NEGATIONS = {
    "add_bias_linear": "--disable-bias-linear",
    "bias_gelu_fusion": "--no-bias-gelu-fusion",
    "yarn_correction_range_round_to_int": "--no-yarn-correction-range-round-to-int",
}
# These kernels are on by default, and come with Transformer Engine and Apex.
WITHOUT_KERNELS = (
    *("--no-rope-fusion", "--no-persist-layer-norm", "--no-gradient-accumulation-fusion"),
    "--no-masked-softmax-fusion",
)


def launch_flags(target: MegatronTarget, folder: str) -> list[str]:
    """Return the flags as a list of words. A job that was Megatron's already keeps its own, so it gets none."""
    if not target.source.is_imported:
        return []
    left_out = (*NO_FLAG, *ONLY_IN_CODE, *token_ids(target.args), *OF_EXPERTS * (not target.args.get("num_experts")))
    args = {key: target.new_args.get(key, value) for key, value in target.args.items() if key not in left_out}
    return ["--load", folder, *_words(args), *WITHOUT_KERNELS * (args["transformer_impl"] == "local")]


def _words(args: Mapping[str, Any]) -> Iterator[str]:
    for key, value in args.items():
        flag = "--" + SPELLINGS.get(key, key).replace("_", "-")
        if key in NEGATIONS:
            yield from [NEGATIONS[key]] * (not value)
        elif value is True:
            yield flag
        elif isinstance(value, tuple):
            yield from (flag, ",".join(map(str, value)))
        elif value is not None and value is not False:
            yield from (flag, str(value).replace(" ", ""))

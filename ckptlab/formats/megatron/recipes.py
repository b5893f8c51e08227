"""The settings that Megatron-Bridge and NeMo 2 save as YAML in place of `args`, and carrying them to a reshape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptlab.engine.segments import OutputFile
from ckptlab.formats.common.index_builder import IndexBuilder
from ckptlab.formats.megatron import stages
from ckptlab.formats.output import copy_of
from ckptlab.storage.containers import yaml_file
from ckptlab.storage.containers.unpickling import fields
from ckptlab.storage.files import File
from ckptlab.storage.folders import Folder

RUN_CONFIG = "run_config.yaml"
WEIGHTS, CONTEXT, MODEL_CONFIG = "weights", "context", "model.yaml"  # NeMo's
# Megatron-LM's arguments, where the model's config has another word.
ARGUMENTS = {
    "num_moe_experts": "num_experts",
    "layernorm_epsilon": "norm_epsilon",
    "bias_activation_fusion": "bias_gelu_fusion",
    "rope_scaling": "use_rope_scaling",
    "seq_len_interpolation_factor": "rotary_seq_len_interpolation_factor",
    "num_layers_in_first_pipeline_stage": stages.FIRST,
    "num_layers_in_last_pipeline_stage": stages.LAST,
}
USUAL_BANDS = {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}  # of Llama 3's rotary scaling


class Recipe(NamedTuple):
    args: dict[str, Any]  # as Megatron-LM would have saved them
    run_config: File | None = None
    context: Folder | None = None

    def files(self, folder: str, args: Mapping[str, Any]) -> Iterator[OutputFile]:
        """Yield the settings of a reshape whose tensors are in `folder`, and whose arguments change to `args`."""
        if self.run_config:  # Bridge decides from it whether to load the generators and the optimizer
            model = {**args, **{key: args[argument] for key, argument in ARGUMENTS.items() if argument in args}}
            saves = {"save_rng": not args["no_save_rng"], "save_optim": not args["no_save_optim"]}
            changes = dict.fromkeys(("", "model", "model.transformer", "optimizer", "ddp"), model)
            changes["checkpoint"] = {**args, **saves}
            yield OutputFile(f"{folder}/{RUN_CONFIG}", [yaml_file.edited(self.run_config.text(), changes)])
        if context := self.context:
            home = folder.removesuffix(WEIGHTS) + CONTEXT
            yield from (copy_of(f"{home}/{context.relative(file)}", file) for file in context.walk())


def read_recipe(builder: IndexBuilder) -> Recipe:
    if file := builder.folder.files.get(RUN_CONFIG):
        saved = builder.load(file, "metadata", parse=yaml_file.load) or {}
        run = {key: value for section in ("rng", "optimizer") for key, value in fields(saved.get(section)).items()}
        if model := fields(saved.get("model")):
            return Recipe(_as_args({**run, **fields(model.get("transformer")), **model}), run_config=file)
        if saved:
            builder.fault("damaged-file", f"{file} has no model section. Restore it from a copy.", file)
    context = builder.folder.parent.folders.get(CONTEXT) if builder.folder.name == WEIGHTS else None
    if context is None:
        return Recipe({})
    for file in context.walk():
        builder.note(file, "other")
    file = context.files.get(MODEL_CONFIG)
    model = fields(fields(file and builder.load(file, "metadata", parse=yaml_file.load)).get("config"))
    # It has the model as the script made it, before NeMo's strategy gave it the job's degrees.
    return Recipe(_as_args({k: v for k, v in model.items() if not k.endswith("parallel_size")}), context=context)


def _as_args(config: Mapping[str, Any]) -> dict[str, Any]:
    args = {ARGUMENTS.get(key, key): value for key, value in config.items() if not key.startswith("_")}
    if function := args.pop("activation_func", None):
        name = str(fields(function).get("_target_", function)).rpartition(".")[2]
        is_gated = bool(config.get("gated_linear_unit"))
        args["swiglu"] = is_gated and name == "silu"
        if is_gated and name != "silu":
            args["glu_activation"] = name
        elif not is_gated and name != "gelu":
            args["squared_relu" if name == "squared_relu" else "activation_func"] = name
    if "share_embeddings_and_output_weights" in config:
        args["untie_embeddings_and_output_weights"] = not config["share_embeddings_and_output_weights"]
    if config.get("num_query_groups"):
        args["group_query_attention"] = True
    if config.get("seq_length") and not config.get("max_position_embeddings"):
        args["max_position_embeddings"] = config["seq_length"]
    if config.get("scale_factor") and config.keys() & USUAL_BANDS.keys():
        unusual = {key: config[key] for key, usual in USUAL_BANDS.items() if config.get(key, usual) != usual}
        args |= {"use_rope_scaling": True, "rope_scaling_factor": config["scale_factor"], "rope_bands": unusual}
    if config.get("should_pad_vocab") is False:
        args.pop("make_vocab_size_divisible_by", None)
    return args

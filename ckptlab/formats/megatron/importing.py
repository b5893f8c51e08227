"""Making a Megatron job of another framework's model, once its tensors have Megatron's names."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckptlab.basics.findings import Finding
from ckptlab.core.index import CheckpointIndex, Group, Training
from ckptlab.core.shards import REPLICATED, ShardSpec
from ckptlab.core.table import ADAM_MOMENTS, MASTER, WEIGHT
from ckptlab.core.topology import Topology
from ckptlab.errors import CkptlabError, UnsupportedError
from ckptlab.formats.common.importing import names_with_moments
from ckptlab.formats.common.settings import model_facts
from ckptlab.formats.megatron import imported_optimizer, names, stages
from ckptlab.formats.megatron.framework_state import MegatronState
from ckptlab.formats.megatron.target import experts_stay_whole
from ckptlab.formats.output import Importer
from ckptlab.models.config import token_ids
from ckptlab.models.experts import expert_number
from ckptlab.models.megatron_args import megatron_args
from ckptlab.models.megatron_layers import defined_cut
from ckptlab.sharding.plan import ShardingPlan
from ckptlab.sharding.planning import padded_vocabularies, whole_shapes
from ckptlab.storage.containers.pickling import instance
from ckptlab.storage.containers.unpickling import fields, stand_in_class
from ckptlab.storage.dtypes import TRAINING_FLOATS, main_dtype
from ckptlab.view.described import described
from ckptlab.view.expressions import Expression, cast
from ckptlab.view.view import View

LOSS_SCALE = Finding("warning", "loss-scale", "The loss scale is left out, so Megatron's starts from its own.")
VOCAB_MULTIPLE = 128  # Megatron's default
# The arguments of a job on one rank. The writer changes them for the plan.
JOB_ARGS: dict[str, Any] = {
    **{f"{axis}_parallel_size": 1 for axis in ("tensor_model", "pipeline_model", "expert_model", "expert_tensor")},
    **dict.fromkeys(("context_parallel_size", "data_parallel_size", "world_size"), 1),
    **dict.fromkeys(("use_distributed_optimizer", "dist_ckpt_optim_fully_reshardable", "sequence_parallel"), False),
    **dict.fromkeys(("use_dist_ckpt", "no_save_optim", "no_save_rng"), True),
    **stages.EVEN,
    "ckpt_format": "torch_dist",
    "make_vocab_size_divisible_by": VOCAB_MULTIPLE,
    "padded_vocab_size": None,
}
# The modules whose `_extra_state` a load asks for. Transformer Engine's norms and attention have one too.
HAS_EXTRA_STATE = re.compile(r"(.*\.(?:linear_\w+|eh_proj|\w*norm|core_attention))\.\w+")


@dataclass(frozen=True)
class ImportedState(MegatronState):
    is_imported: bool = True

    def adapt(self, index: CheckpointIndex, plan: ShardingPlan) -> ShardingPlan:
        shapes = {**plan.shapes, **padded_vocabularies(index, plan.shapes, plan.grid.tp)}
        dealt = plan.stages if plan.stages_given else stages.dealt(shapes, plan.grid.pp)
        return super().adapt(index, replace(plan, shapes=shapes, stages=dealt))


def adopt(view: View, options: Mapping[str, Any]) -> tuple[View, tuple[Finding, ...]]:
    """Return the view with the index that a Megatron job's checkpoint of it would have, and what the move changes."""
    dtype = _compute_dtype(view)
    buffers = frozenset(name for name in view.states if name.endswith(".expert_bias"))
    args = _model_args(view, options.get("layer_spec"), dtype)
    ties = {} if args["untie_embeddings_and_output_weights"] else {names.OUTPUT: names.EMBEDDING}
    view = view.without(ties)
    trained = names_with_moments(view, buffers, "Megatron")
    if options.get("schedule") and not trained:
        cause = "has no optimizer state, so its training starts anew. Leave schedule out, and give Megatron its flags"
        raise CkptlabError(f"{view.path} {cause}.", view.path, "schedule")
    run = imported_optimizer.converted(view, trained, options) if trained else imported_optimizer.NONE
    args |= run.args
    training = Training("megatron", config=args, dtype=dtype, groups=run.groups, buffers=buffers)
    view = described(_in_megatrons_states(view, trained, buffers, dtype), training, ties)
    saved_args = instance("argparse", "Namespace", args | {"params_dtype": stand_in_class("torch", dtype)})
    top = {"args": saved_args, "checkpoint_version": 3.0, "iteration": run.step or 0, **run.top}
    index = replace(
        view.index,
        topology=Topology(zero_stage=int(bool(trained))),
        step=run.step,
        metadata={"args": args},
        model=replace(model_facts(view.index.hints, args), qkv_layout="per_head"),
        cuts=_cuts(view.index, args),
        framework_state=ImportedState(top, _optimizers(run.groups), _extra_states(view.states), {}, False),
    )
    return replace(view, index=index), (*run.findings, *[LOSS_SCALE] * (bool(trained) and dtype == "float16"))


def _compute_dtype(view: View) -> str:
    """Return the dtype that the model computes in. Under the Trainer's mixed precision, the weights are wider."""
    tensors = {name: view.tensor(name, WEIGHT if WEIGHT in held else None) for name, held in view.states.items()}
    if odd := [name for name, tensor in tensors.items() if tensor.dtype not in ("bfloat16", "float16", "float32")]:
        cause = f"has {tensors[odd[0]].dtype} weights, such as {tensors[odd[0]].name!r}, which Megatron does not load"
        raise UnsupportedError(f"{view.path} {cause}. Merge it to bf16 first.", view.path)
    trainer = fields(view.index.metadata.get("training_args"))
    mixed = "bfloat16" if trainer.get("bf16") else "float16" if trainer.get("fp16") else None
    saved = view.index.training.dtype or main_dtype((tensor.dtype, tensor.numel) for tensor in tensors.values())
    return mixed or (saved if saved in TRAINING_FLOATS and saved else "float32")


def _in_megatrons_states(view: View, trained: Collection[str], buffers: Collection[str], dtype: str) -> View:
    """Give each trained name a weight in `dtype`, and a master and moments in fp32. Others keep their best copy."""
    dtypes = defaultdict[str, set[str]](set)
    for name in () if trained else view.states:
        dtypes[_kind(name)].add(view.tensor(name).dtype)

    def expression(name: str, state: str) -> Expression:
        if not trained:  # the layers and experts of one key are stacked, so they need one dtype
            return cast(view.tensor(name), "float32") if len(dtypes[_kind(name)]) > 1 else view.tensor(name)
        if state == WEIGHT and name not in buffers:
            is_saved = WEIGHT in view.states[name] and view.tensor(name, WEIGHT).dtype == dtype
            return cast(view.tensor(name, WEIGHT if is_saved else None), dtype)
        return cast(view.tensor(name, state if state in ADAM_MOMENTS else None), "float32")

    states: dict[str, Collection[str]] = dict.fromkeys(sorted(view.states, key=names.model_order), (WEIGHT,))
    return replace(view, states=states | dict.fromkeys(trained, (WEIGHT, MASTER, *ADAM_MOMENTS)), expression=expression)


def _kind(name: str) -> str:
    """Return a name without the numbers of its layer and its expert."""
    return re.sub(r"\.[0-9]+\.", ".", name)


def _model_args(view: View, layer_spec: str | None, dtype: str) -> dict[str, Any]:
    dropout = view.config.get("attention_dropout")
    return (
        megatron_args(view.config)
        | JOB_ARGS
        | {
            "attention_dropout": float(dropout) if isinstance(dropout, int | float) else 0.0,
            **token_ids(view.config),  # Megatron does not use them; an export does
            "hidden_dropout": 0.0,  # Megatron's default is 0.1
            "transformer_impl": "local" if layer_spec == "local" else "transformer_engine",
            "bf16": dtype == "bfloat16",
            "fp16": dtype == "float16",
        }
    )


def _cuts(index: CheckpointIndex, args: Mapping[str, Any]) -> dict[str, ShardSpec]:
    shapes = whole_shapes(index)

    def cut_of(name: str) -> ShardSpec:
        if experts_stay_whole(args) and expert_number(name) is not None:
            return REPLICATED
        is_cut = name.endswith(".softmax_offset") or (args["transformer_impl"] == "local" and "_down_proj." in name)
        return defined_cut(name, shapes) or (ShardSpec(0) if is_cut else REPLICATED)

    return {name: cut_of(name) for name in shapes}


def _optimizers(groups: Collection[Group]) -> list[dict[str, Any]]:
    return [{"param_groups": [group.settings for group in groups]}] * bool(groups)


def _extra_states(held: Collection[str]) -> dict[str, Any]:
    modules = (match[1] for match in map(HAS_EXTRA_STATE.fullmatch, held) if match)
    return {f"{module}._extra_state": lambda: None for module in modules}


IMPORTER = Importer("megatron", lambda index: isinstance(index.framework_state, MegatronState), adopt)

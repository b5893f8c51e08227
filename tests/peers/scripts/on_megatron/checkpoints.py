"""Resume the corpus's Megatron runs with the distributed optimizer, from the torch_dist or the legacy format."""

import re
from collections import defaultdict
from dataclasses import fields
from pathlib import Path

import torch
from common import MOMENTS, gather, join
from megatron.core import dist_checkpointing
from megatron.core import parallel_state as mpu

from on_megatron import gpt

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"


def load_sharded(folder, model, optimizer):
    metadata = dist_checkpointing.load_content_metadata(str(folder))
    metadata |= {"dp_cp_group": mpu.get_data_parallel_group(with_context_parallel=True)}
    wanted = {"model": model.sharded_state_dict(metadata=metadata)}
    wanted["optimizer"] = optimizer.sharded_state_dict(wanted, is_loading=True, metadata=metadata)
    state = dist_checkpointing.load(wanted, str(folder))
    model.load_state_dict(state["model"], strict=True)
    optimizer.load_state_dict(state["optimizer"])


def load_legacy(folder, model, optimizer):
    name = f"mp_rank_{mpu.get_tensor_model_parallel_rank():02d}"
    if model.config.pipeline_model_parallel_size > 1:
        name += f"_{mpu.get_pipeline_model_parallel_rank():03d}"
    state = torch.load(folder / name / "model_optim_rng.pt", weights_only=False)
    for degree in ("tensor_model_parallel_size", "pipeline_model_parallel_size"):
        assert getattr(state["args"], degree) == getattr(model.config, degree), f"args.{degree} is wrong"
    model.load_state_dict(state["model"], strict=True)
    optimizer.load_state_dict(state["optimizer"])
    optimizer.load_parameter_state(str(folder / name / "distrib_optim.pt"))


def whole_name(model, name):
    """Return a parameter's name with its layer numbered among those of all stages."""
    return re.sub(r"(?<=^decoder\.layers\.)\d+", lambda n: str(model.decoder.layers[int(n[0])].layer_number - 1), name)


def pieces(model, optimizer):
    """Yield this rank's flat pieces: which tensor each is of, its shard's rank and shape, its start, its values."""
    for name, parameter in model.named_parameters():
        dim = parameter.partition_dim if parameter.tensor_model_parallel else None
        shard = 0 if dim is None else mpu.get_tensor_model_parallel_rank(), parameter.shape
        found = [("working", 0, parameter)]
        for part in optimizer.chained_optimizers:
            if parameter in part.model_param_group_index_map:
                start = part._get_model_param_range_map(parameter)["param"].start
                states = part._get_main_param_and_optimizer_states(parameter)
                found += [(kind, start, states[kind]) for kind in ("param", *MOMENTS)]
        for kind, start, values in found:
            yield (kind, whole_name(model, name), dim), *shard, start, values.detach().flatten().clone()


def held_by(model, optimizer):
    """Return the tensors of all ranks, joined, and raise if two copies differ."""
    shards, whole = defaultdict(dict), defaultdict(dict)
    for of_a_rank in gather(list(pieces(model, optimizer))):
        for tensor, tp_rank, shape, start, values in of_a_rank:
            shard = shards[tensor].setdefault(tp_rank, torch.full(shape, torch.nan, dtype=values.dtype))
            target = shard.view(-1)[start : start + len(values)]
            assert target.isnan().all() or target.equal(values), f"the copies of {tensor} differ"
            target.copy_(values)
    for (kind, name, dim), by_rank in shards.items():
        blocks = 2 if model.config.gated_linear_unit and re.search(r"linear_fc1\.(weight|bias)$", name) else 1
        whole[kind][name] = join([by_rank[rank] for rank in sorted(by_rank)], dim or 0, blocks)
    if model.share_embeddings_and_output_weights:
        for tensors in whole.values():
            tensors.setdefault(HEAD, tensors[EMBEDDING])
    moments = {(name, key): tensor for key in MOMENTS for name, tensor in whole[key].items()}
    return {"working": whole["working"], "masters": whole["param"], "moments": moments}


def resume(folder, config, tokens, tp, pp):
    """Return what the model and the optimizer hold after the load, and the loss on `tokens`."""
    model = gpt.build(gpt.Shape(**{field.name: config[field.name] for field in fields(gpt.Shape)}), tp, pp)
    (wrapped, optimizer), tokens = gpt.for_training(model), torch.tensor(tokens)
    gpt.loss(wrapped, tokens, backward=True)
    updated, _, _ = optimizer.step()  # torch's AdamW has no state to load into before its first step
    assert updated
    iteration = Path(folder, f"iter_{int(Path(folder, 'latest_checkpointed_iteration.txt').read_text()):07d}")
    is_sharded = dist_checkpointing.check_is_distributed_checkpoint(str(iteration))
    (load_sharded if is_sharded else load_legacy)(iteration, model, optimizer)
    return held_by(model, optimizer) | {"loss": gpt.loss(wrapped, tokens)}

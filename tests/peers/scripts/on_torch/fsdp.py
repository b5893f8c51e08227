"""Resume a DCP folder under FSDP2 and AdamW."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from common import MOMENTS
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Holder(nn.Module):
    def forward(self):
        """Do nothing: `fully_shard` only wants the method to exist."""


def zeroed_model(shapes):
    model = Holder()
    for name, shape in shapes.items():
        owner, (*path, leaf) = model, name.split(".")
        for part in path:
            if not hasattr(owner, part):
                owner.add_module(part, Holder())
            owner = getattr(owner, part)
        owner.register_parameter(leaf, nn.Parameter(torch.zeros(shape)))
    return model


def stored_groups(folder):
    """Return the names of the parameters in each of the optimizer's groups."""
    keys, groups = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata, {}
    while (key := f"optimizer.param_groups.{len(groups)}.params") in keys:
        groups[key] = None
    dcp.load(groups, checkpoint_id=folder)
    return groups.values()


def resume(folder, shapes):
    """Return what a model with parameters of these shapes, and its optimizer, hold after the load."""
    model = fully_shard(zeroed_model(shapes), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    adam = torch.optim.AdamW([{"params": [*map(model.get_parameter, names)]} for names in stored_groups(folder)])
    state = {"model": get_model_state_dict(model), "optimizer": get_optimizer_state_dict(model, adam)}
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(model, state["model"])
    set_optimizer_state_dict(model, adam, state["optimizer"])
    weights = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
    moments = {(name, key): adam.state[p][key].full_tensor() for name, p in model.named_parameters() for key in MOMENTS}
    steps = {int(state["step"]) for state in adam.state.values()}
    return {"working": weights, "masters": weights, "moments": moments, "steps": sorted(steps)}

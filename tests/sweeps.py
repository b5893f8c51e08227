"""Long sweeps, of which `make test` runs a part and `make test-exhaustive` the rest."""

import pytest
from cases import CASES, case

# Between them, these have each framework's files and each way to cut a tensor.
VARIED = (
    "dcp-safetensors-dp2-tp2",
    "dcp-titan-tied",
    "ds-zero2-bf16-dp4-accum2",
    "ds-zero3-buffers-dp3",
    "ds3d-llama-tp2-pp1-dp3-zero1",
    "hf-sharded-safetensors",
    "megatron-dist-moe-ep2",
    "megatron-legacy-uneven-pp3",
    "paddle-distcp-tp2-sharding2-split-bf16",
    "paddle-static-sharding2-combined",
    "torch-legacy",
    "torch-odd-tensors",
)


def sweep(values, usual, name=str):
    """Return a parameter for each value. Those that are not `usual` are marked as exhaustive."""
    assert [one for one in usual if one not in values] == []
    return [pytest.param(one, id=name(one), marks=() if one in usual else pytest.mark.exhaustive) for one in values]


def corpus(usual=VARIED):
    """Return a sweep over the cases of the corpus."""
    return sweep(CASES, [case(name) for name in usual], lambda one: one.name)

"""Transforms compose: any region of any chain of them equals that slice of the same steps done eagerly in torch."""

import functools

import pytest
import torch
from cases import case
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from view.test_expressions import box_of

import ckptlab
from ckptlab.engine.options import JobOptions
from ckptlab.engine.tensors import read_tensor
from ckptlab.transforms.average import Average
from ckptlab.transforms.cast import cast_floats
from ckptlab.transforms.convert import convert
from ckptlab.transforms.lora import lora
from ckptlab.transforms.select import select
from ckptlab.transforms.trim import trim

SOURCE = case("megatron-dist-tp2-pp2-tied-distopt")
ADAPTED = [f"decoder.layers.1.{module}" for module in ("self_attention.linear_qkv", "mlp.linear_fc1")]
VOCABULARIES = ("embedding.word_embeddings.weight", "output_layer.weight", "model.embed_tokens.weight")


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    factors, random = {}, torch.manual_seed(0)
    for module in ADAPTED:
        rows, columns = SOURCE.weights()[f"{module}.weight"].shape
        factors[f"{module}.lora_A.weight"] = torch.randn(2, columns, generator=random)
        factors[f"{module}.lora_B.weight"] = torch.randn(rows, 2, generator=random)
    save_file(factors, path := tmp_path_factory.mktemp("adapter") / "factors.safetensors")
    return select(ckptlab.open(path)._view, {}), factors


def averaged(view, eager, adapter):
    return Average([view, view], [0.25, 0.5]).view(JobOptions()), {name: one * 0.75 for name, one in eager.items()}


def folded(view, eager, adapter):
    options = {"lora": "fold", "base": view, "adapter_config": {"lora_alpha": 2, "use_rslora": False}}
    updates = {f"{m}.weight": adapter[1][f"{m}.lora_B.weight"] @ adapter[1][f"{m}.lora_A.weight"] for m in ADAPTED}
    return lora(adapter[0], options), eager | {name: eager[name] + update for name, update in updates.items()}


def trimmed(view, eager, adapter):
    return trim(view, {"trim_vocab": 19}), eager | {name: eager[name][:19] for name in VOCABULARIES if name in eager}


def widened(view, eager, adapter):
    return cast_floats(view, {"dtype": "float64", "keep_dtype": None}), eager


def exported(view, eager, adapter):
    """The source has two key heads, each with two queries. Heads have two rows, so the rotary order is the same."""
    q, k, v = eager[f"{ADAPTED[0]}.weight"].view(2, 8, 8).split([4, 2, 2], 1)
    gate, up = eager[f"{ADAPTED[1]}.weight"].chunk(2)
    parts = {"self_attn.q": q, "self_attn.k": k, "self_attn.v": v, "mlp.gate": gate, "mlp.up": up}
    want = {f"model.layers.1.{name}_proj.weight": one.reshape(-1, 8) for name, one in parts.items()}
    options = {"format": "hf", "lora": None, "config": {"rotary_interleaved": True}}
    return convert(view, options), want | {VOCABULARIES[2]: eager[VOCABULARIES[0]]}


@functools.cache
def source():
    return select(SOURCE.open()._view, {}), {name: one.double() for name, one in SOURCE.weights().items()}


@settings(max_examples=120, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    before=st.lists(st.sampled_from([averaged, folded, trimmed, widened]), max_size=4),
    after=st.none() | st.lists(st.sampled_from([averaged, trimmed, widened]), max_size=2),
    data=st.data(),
)
def test_any_region_of_a_chain_of_transforms_is_right(adapter, before, after, data):
    view, eager = widened(*source(), adapter)
    for step in [*before, *([] if after is None else [exported, *after])]:
        view, eager = step(view, eager, adapter)
    for name in (name for name in eager if name in VOCABULARIES or "layers.1" in name):
        offset, size, slices = box_of(data.draw, eager[name].shape)
        assert view.tensor(name).shape == eager[name].shape
        torch.testing.assert_close(
            read_tensor(view.tensor(name).part(offset, size)), eager[name][slices], rtol=0, atol=1e-5
        )

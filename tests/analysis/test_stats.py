import math
import threading

import numpy as np
import pytest
import torch
from cases import case

import ckptlab
from ckptlab.errors import CancelledError, CkptlabError

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
MEASURES = ["numel", "min", "max", "mean", "std", "norm", "zeros", "nans", "infs"]


def expected(tensor):
    values = (tensor.cdouble().abs() if tensor.is_complex() else tensor.double()).flatten().numpy()
    finite = values[np.isfinite(values)]
    spread = [finite.min(), finite.max(), finite.mean(), finite.std()] if len(finite) else [math.nan] * 4
    counts = (values == 0).sum(), np.isnan(values).sum(), np.isinf(values).sum()
    return pytest.approx([len(values), *spread, np.linalg.norm(finite), *counts], rel=2e-5, abs=1e-8, nan_ok=True)


def saved(folder, **tensors):
    torch.save(tensors, folder / "model.pt")
    return ckptlab.open(folder / "model.pt")


@pytest.mark.parametrize("name", ["torch-odd-tensors", "ds3d-llama-tp2-pp1-dp3-zero1"])
def test_every_tensor_and_state_matches_numpy(name):
    ck = case(name).open()
    frame = ck.stats(progress=False)
    assert len(frame) == ck.tensors["tied_to"].isna().sum()
    for _, row in frame.iterrows():
        assert row[MEASURES].tolist() == expected(ck.tensor(row["name"], row["state"])), row["name"]


def test_many_chunks_with_a_large_mean_and_a_chunk_of_nan(tmp_path):
    values = 1e6 + torch.randn(1_500_000, generator=torch.Generator().manual_seed(0))
    values[:300_000], values[-1] = math.nan, -math.inf
    row = saved(tmp_path, w=values).stats(progress=False).iloc[0]
    assert row[MEASURES].tolist() == expected(values)
    assert row["mean"] == pytest.approx(values[300_000:-1].double().mean().item(), abs=1e-5)


@pytest.mark.parametrize(
    ("size", "dtype"), [(2.0**125, "float32"), (2.0**-140, "float32"), (1e300, "float64"), (1e-300, "float64")]
)
def test_squares_neither_overflow_nor_vanish(tmp_path, size, dtype):
    ck = saved(tmp_path, w=torch.tensor([size, 3 * size], dtype=getattr(torch, dtype)))
    row = ck.stats(progress=False).iloc[0]
    assert [row[key] / size for key in ("mean", "std", "norm")] == pytest.approx([2, 1, math.sqrt(10)])


def test_a_rank_is_measured_from_its_own_bytes():
    ck = case("ds3d-bloom-tp2-pp2-dp2-drift").open()
    shards = ck.shards
    frame = ck.stats(by="rank", progress=False)
    counts = (shards["stop"] - shards["start"]).groupby([shards["rank"], shards["state"]], observed=True).sum()
    assert frame.set_index(["rank", "state"])["numel"].to_dict() == counts.to_dict()
    norms = [name for name in ck.state_dict() if "layernorm.weight" in name]
    assert any(ck.stats(name, "master", "rank", progress=False)["mean"].nunique() > 1 for name in norms[:1])
    name = next(name for name in ck.state_dict() if name.endswith("dense_4h_to_h.weight"))
    halves = ck.stats(name, "weight", "rank", progress=False)[MEASURES].drop_duplicates()
    assert halves.to_numpy().tolist() == [expected(half) for half in ck.tensor(name, "weight").chunk(2, 1)]


def test_only_what_is_named_is_read():
    ck, seen = case("ds-zero2-bf16-dp4-accum2").open(), []
    name = next(iter(ck.state_dict()))
    frame = ck.stats(name, "exp_avg", progress=lambda done, total: seen.append((done, total)))
    assert frame[["name", "state"]].to_numpy().tolist() == [[name, "exp_avg"]]
    assert seen[-1] == (ck.tensor(name, "exp_avg").nbytes,) * 2


@pytest.mark.parametrize("options", [{"names": "nope"}, {"state": "nope"}, {"by": "nope"}, {"device": "nope"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(CkptlabError, match="nope"):
        case("torch-odd-tensors").open().stats(**options)


def test_it_can_be_cancelled():
    cancel = threading.Event()
    cancel.set()
    with pytest.raises(CancelledError):
        case("torch-odd-tensors").open().stats(progress=False, cancel=cancel)


def test_a_histogram_counts_every_finite_element():
    ck = case("torch-odd-tensors").open()
    for row in ck.stats(progress=False).itertuples():
        bars = ck.plot.histogram(row.name, bins=5, progress=False).data
        assert sum(sum(bar.y) for bar in bars) == row.numel - row.nans - row.infs, row.name
    bar = ck.plot.histogram("base", bins=5, progress=False).data[0]
    assert list(bar.y) == np.histogram(ck.tensor("base").double().numpy(), 5)[0].tolist()


def test_the_heat_map_has_layers_in_order_and_crosses_nan(tmp_path):
    tensors = {f"h.{n}.<b>.weight": torch.full((2,), n + 1.0) for n in (10, 2, 1)}
    tensors["h.2.<b>.weight"][0] = math.nan
    figure = saved(tmp_path, **tensors).plot.stats("max", progress=False)
    assert list(map(list, figure.data[1].z)) == [[2, 3, 11]]
    assert (figure.layout.xaxis.ticktext, figure.layout.yaxis.ticktext) == (("1", "2", "10"), ("&lt;b&gt;.weight",))
    assert figure.data[2].x == (1,)

import json
import math

import pytest
import torch
from cases import case

import ckptlab
from ckptlab import plots
from ckptlab.analysis.diff import moves
from ckptlab.cli import main
from ckptlab.errors import CkptlabError

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
W = torch.randn(96, 40, generator=torch.Generator().manual_seed(0))
SWIGLU = "megatron-legacy-tp2-pp2-vpp2-tied"


def diff(a, b, state=None):
    return ckptlab.diff(a, b, state, progress=False)


def kinds(a, b, state=None):
    return diff(a, b, state).set_index("name")["kind"].to_dict()


def kind(a, b):
    return kinds({"w": a}, {"w": b})["w"]


def spoiled(tensor, value=7.0):
    """With another last element, which no probe sees."""
    copy = tensor.contiguous().clone()
    copy.view(-1)[-1] = value
    return copy


def swapped_at_the_end(tensor):
    """The norm stays, and so does what the last row holds."""
    copy = tensor.contiguous().clone()
    copy.view(-1)[-2:] = copy.view(-1)[-2:].flip(0)
    return copy


KINDS = [
    ("equal", W, W.T.contiguous().T),
    ("equal", spoiled(W, math.nan), spoiled(W, -math.nan)),
    ("rounding", W, W.bfloat16()),
    ("rounding", W.half(), W),
    ("rounding", W, W.bfloat16().float()),
    ("rounding", W, W.to(torch.float8_e4m3fn)),
    ("padding", W, torch.cat([W, torch.zeros(4, 40)])),
    ("transposed", W, W.T),
    ("transposed", W[:40], W[:40].T),
    ("transposed", W, W.T.bfloat16()),
    ("reordered", W, W.roll(32, 0)),
    ("reordered", W, W.roll(8, 1).bfloat16()),
    ("reordered", W.view(4, 24, 40), W.view(4, 24, 40).flip(1)),
    ("reordered", W.flatten(), W.flatten().roll(100)),
    ("scaled", W, W * -0.3),
    ("scaled", W.bfloat16(), W.bfloat16() * 1.7),
    ("zeros", W, torch.zeros_like(W)),
    ("zeros", torch.zeros_like(W), W),
]


@pytest.mark.parametrize("tile", [500, 2**19])
@pytest.mark.parametrize(("expected", "a", "b"), KINDS, ids=[one[0] for one in KINDS])
def test_a_kind_holds_only_if_it_holds_for_the_last_element(monkeypatch, tile, expected, a, b):
    monkeypatch.setattr(moves, "TILE_ELEMENTS", tile)
    assert kind(a, b) == expected
    assert kind(*((a, spoiled(b)) if a.float().any() else (spoiled(a), b))) == "changed"


def test_a_move_that_only_looks_right_is_a_change():
    assert kind(W, swapped_at_the_end(W.roll(32, 0))) == "changed"
    assert kind(W[:40], swapped_at_the_end(W[:40].T)) == "changed"


def test_sizes():
    row = diff({"w": W}, {"w": spoiled(W, W[-1, -1] + 2)}).iloc[0]
    sizes = row[["differing", "max_abs_diff", "diff_norm", "relative_diff"]].tolist()
    assert sizes == pytest.approx([1, 2, 2, 2 / W.norm().item()], rel=1e-5)
    row = diff({"w": W}, {"w": spoiled(W, math.nan)}).iloc[0]
    assert (row["kind"], row["differing"], row["relative_diff"]) == ("changed", 1, math.inf)


def test_what_fp64_or_fp16_cannot_hold_is_still_a_change():
    assert kind(torch.tensor([2**60, 1]), torch.tensor([2**60 + 1, 1])) == "changed"
    assert kind(torch.tensor([1e6, 1.0]), torch.tensor([1e6, 1.0]).half()) == "changed"


def test_every_dtype_and_view():
    odd = case("torch-odd-tensors")
    held = dict(odd.open().state_dict())
    assert set(kinds(odd.path, held).values()) == {"equal"}
    blank = {name: torch.zeros(one.shape, dtype=one.dtype) for name, one in held.items()}
    found = kinds(odd.path, blank)
    assert {name for name in found if found[name] != "zeros"} == {"empty", "empty_2d", "not_finite"}
    complex_values = held["complex64"]
    assert kind(complex_values.conj(), complex_values.conj().resolve_conj()) == "equal"
    assert kind(W.numpy()[::-1], W.flip(0)) == "equal"


def test_a_reshape_is_equal_and_a_bf16_merge_is_rounding(tmp_path):
    ck = case("ds-zero2-bf16-dp4-accum2").open()
    ck.reshape(dp=3, zero_stage=3).write(tmp_path / "z3", progress=False)
    ck.merge(tmp_path / "bf16", "bf16", progress=False)
    for state in (None, "exp_avg_sq"):
        assert set(kinds(ck, tmp_path / "z3", state).values()) == {"equal"}
    assert set(kinds(ck, tmp_path / "bf16").values()) == {"rounding"}
    assert set(kinds(ck.state_dict("weight"), tmp_path / "bf16").values()) == {"equal"}


def test_a_plainly_concatenated_swiglu_is_reordered():
    ck = case(SWIGLU).open()
    plan = ck.reshape(tp=2, pp=1, dp=1)
    fused = [name for name in ck.state_dict() if name.endswith("linear_fc1.weight")]
    plain = {name: torch.cat([plan.state_dict(rank)[name] for rank in (0, 1)]) for name in fused}
    frame = diff(ck, {**ck.state_dict(), **plain})
    different = frame[frame["kind"] != "equal"]
    assert different["name"].tolist() == fused
    assert set(zip(different["kind"], different["detail"], strict=True)) == {("reordered", "4 blocks along axis 0")}


def test_rows_are_padding_only_beyond_a_known_vocabulary(tmp_path):
    name = "model.embed_tokens.weight"
    torch.save({name: W}, tmp_path / "a.pt")
    ck = ckptlab.open(tmp_path / "a.pt", hints={"vocab_size": 90})
    others = W[:90], spoiled(W), W[:92].bfloat16(), spoiled(W[:90]), W[:80]
    assert [kinds(ck, {name: b})[name] for b in others] == ["padding", "padding", "rounding", "changed", "changed"]
    row = diff(tmp_path / "a.pt", {name: W[:90]}).iloc[0]
    assert row["kind"] == "changed"
    assert "vocab_size" in row["detail"]


def test_names_match_across_ties_and_fused_norms():
    a = {"embed": W, "head": W, "layers.0.mlp.linear_fc1.layer_norm_weight": W[0], "old": W[1]}
    b = {"head": W, "layers.0.pre_mlp_layernorm.weight": W[0], "new": W[1]}
    assert kinds(a, b) == dict.fromkeys(a, "equal") | {"old": "only_a", "new": "only_b"}
    assert kinds({"embed": W, "head": W}, {"embed": W, "head": spoiled(W)}) == {"embed": "equal", "head": "changed"}


@pytest.mark.parametrize("side", [3, {}, {"w": W.to_sparse()}, {"w": W.to("meta")}, "no/such/path"])
def test_what_cannot_be_compared_is_refused(side):
    with pytest.raises(CkptlabError):
        diff({"w": W}, side)


def test_the_shell_exits_1_on_a_difference(tmp_path, capsys):
    a, b = str(tmp_path / "a.pt"), str(tmp_path / "b.pt")
    torch.save({"w": W * 1e-12, "old": W}, a)
    torch.save({"w": W * 2e-12}, b)
    assert [main(["diff", a, a]), main(["diff", a, b]), main(["diff", a, b, "--state", "nope"])] == [0, 1, 2]
    assert "b is a times 2" in capsys.readouterr().out
    assert main(["diff", a, b, "--json"]) == 1
    rows = json.loads(capsys.readouterr().out)["tensors"]
    assert [row["max_abs_diff"] for row in rows] == [pytest.approx(W.abs().max().item() * 1e-12, abs=0, rel=1e-5), None]


def test_the_plot_colours_changes_and_crosses_the_rest():
    a = {f"h.{n}.w": W.clone() for n in range(3)}
    frame = diff(a, a | {"h.1.w": spoiled(W), "h.2.w": W.T})
    figure = plots.diff_by_layer(frame)
    assert list(figure.data[1].z[0]) == [None, frame["relative_diff"][1], None]
    assert figure.data[2].x == (2,)
    assert not plots.diff_by_layer(diff(a, a)).data

"""Averaging: the mean itself, matching across layouts, ties and padding, and what is refused."""

import os

import pytest
import torch
from cases import assert_same, case, fingerprint
from safetensors.torch import load_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning, cli

RUN = case("ds-run-three-tags")
STEPS = [RUN.path / f"global_step{step}" for step in (2, 9, 10)]
TRUTHS = [load_file(RUN.folder / f"weights{tag}.safetensors") for tag in (".global_step2", ".global_step9", "")]


@pytest.fixture(autouse=True)
def small_tasks(set_limits):
    set_limits(task_bytes=4000)


def mean(truths, shares):
    return {name: sum(t[name].float() * share for t, share in zip(truths, shares, strict=True)) for name in truths[0]}


def averaged(sources, out, *args, **options):
    return load_file(ckptlab.average(sources, out, *args, progress=False, sync=False, **options).files[0])


def saved(folder, *states):
    paths = [folder / f"{index}.pt" for index in range(len(states))]
    for state, path in zip(states, paths, strict=True):
        torch.save(state, path)
    return paths


@pytest.mark.parametrize(
    ("weights", "shares"), [(None, [1 / 3] * 3), ([1, 2, 5], [1 / 8, 2 / 8, 5 / 8]), ("2 1 1", [1 / 2, 1 / 4, 1 / 4])]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_three_steps_give_the_weighted_mean_of_their_truths(tmp_path, weights, shares, dtype):
    want = {name: value.to(dtype) for name, value in mean(TRUTHS, shares).items()}
    assert_same(averaged(STEPS, tmp_path / "out", weights, dtype), want)


def test_it_is_written_as_a_merge_is(tmp_path):
    llama = case("hf-sharded-safetensors")
    other = {name: torch.randn(value.shape) for name, value in llama.weights().items()}
    other["lm_head.weight"] = other["model.embed_tokens.weight"]
    sources, want = [llama.path, *saved(tmp_path, other)], mean([llama.weights(), other], [0.5, 0.5])
    ckptlab.average(sources, tmp_path / "hf", dtype="fp32", format="hf", max_shard_size=9000, progress=False)
    assert_same(dict(ckptlab.open(tmp_path / "hf").state_dict()), want)
    assert (tmp_path / "hf" / "config.json").exists()
    result = ckptlab.average(sources, tmp_path / "torch", dtype="fp32", format="torch", progress=False)
    assert_same(torch.load(result.files[0]), want)


def test_the_command_averages(tmp_path):
    assert cli.main(["average", *map(str, STEPS[:2]), str(tmp_path / "out"), "--weights", "3,1"]) == 0
    assert_same(load_file(tmp_path / "out" / "model.safetensors"), mean(TRUTHS[:2], [0.75, 0.25]))


@pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")
@pytest.mark.parametrize("name", ["dcp-fsdp2-dp2-tp2", "ds3d-llama-tp2-pp1-dp3-zero1"])
def test_layouts_and_formats_mix(tmp_path, name):
    truth = case(name).weights()
    other = {key: torch.randn(value.shape).bfloat16() for key, value in truth.items() if value.is_floating_point()}
    got = averaged([*saved(tmp_path, truth | other), case(name).open()], tmp_path / "out")
    assert_same(got, truth | mean([other, truth], [0.5, 0.5]))


def test_sixteen_bit_weights_are_summed_in_fp32(tmp_path):
    states = [{"w": torch.randn(999).bfloat16()} for _ in range(7)]
    want = mean(states, [1 / 7] * 7)["w"].bfloat16()
    assert_same(averaged(saved(tmp_path, *states), tmp_path / "out"), {"w": want})


def test_a_tie_matches_either_of_its_names_or_two_tensors(tmp_path):
    a, b, c, d = (torch.randn(3, 2) for _ in range(4))
    sources = saved(tmp_path, {"embed": a, "head": a}, {"head": b}, {"embed": c, "head": d})
    want = mean([{"embed": a, "head": a}, {"embed": b, "head": b}], [0.5, 0.5])
    assert_same(averaged(sources[:2], tmp_path / "tied"), want)
    want = mean([{"embed": a, "head": a}, {"embed": c, "head": d}], [0.5, 0.5])
    assert_same(averaged(sources[::2], tmp_path / "untied"), want)


@pytest.mark.parametrize("rows", [(8, 12), (12, 8)])
def test_vocabulary_padding_matches_only_where_the_size_is_known(tmp_path, rows):
    name = "model.embed_tokens.weight"
    states = [{name: torch.randn(n, 4), "model.layers.0.self_attn.q_proj.weight": torch.ones(4, 4)} for n in rows]
    sources = saved(tmp_path, *states)
    with pytest.raises(CkptlabError, match="vocab_size"):
        averaged(sources, tmp_path / "out")
    got = averaged([ckptlab.open(path, hints={"vocab_size": 7}) for path in sources], tmp_path / "out")
    assert torch.equal(got[name][:7], states[0][name][:7] / 2 + states[1][name][:7] / 2)


def test_counters_come_from_the_last_with_a_warning(tmp_path):
    sources = saved(tmp_path, *({"w": torch.ones(2), "seen": torch.tensor(n)} for n in (3, 2**40 + 1)))
    with pytest.warns(CkptlabWarning, match="'seen'"):
        assert averaged(sources, tmp_path / "out")["seen"].item() == 2**40 + 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"extra": torch.ones(1)}, "only the (first|second) has .*'extra'"),
        ({"w": torch.ones(3, 2)}, "'w' has the shapes"),
        ({"w": torch.ones(2, 3).long()}, "float32 in the first and int64"),
        ({"q": torch.ones(2, dtype=torch.uint8)}, "'q' differs"),
    ],
)
def test_checkpoints_that_do_not_match_are_refused(tmp_path, change, cause):
    state = {"w": torch.ones(2, 3), "q": torch.zeros(2, dtype=torch.uint8)}
    with pytest.raises(CkptlabError, match=cause):
        averaged(saved(tmp_path, state, state | change), tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["0.pt", "1.pt"]


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")], [1, float("inf")], "12", 3])
def test_bad_weights_are_refused(tmp_path, weights):
    with pytest.raises(CkptlabError, match="The weights"):
        averaged(STEPS[:2], tmp_path / "out", weights)


@pytest.mark.parametrize("sources", [[], str(STEPS[0]), None])
def test_a_list_is_needed(tmp_path, sources):
    with pytest.raises(CkptlabError, match="in a list"):
        averaged(sources, tmp_path / "out")


def test_no_source_is_written_to(tmp_path):
    copy = RUN.copy(tmp_path)
    before = fingerprint(tmp_path)
    with pytest.raises(CkptlabError, match="never changed"):
        averaged([STEPS[0], copy.path], copy.path / "global_step10", overwrite=True)
    assert fingerprint(tmp_path) == before

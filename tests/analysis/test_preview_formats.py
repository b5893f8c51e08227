"""A preview with a format is of what is then written, and the advisor's layouts can be written."""

import pytest
from cases import case
from damage import verdicts
from sweeps import sweep

import ckptlab
from ckptlab import CkptlabError, bundled
from ckptlab.formats.writers import WRITERS, own_format

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")

SOURCES = {name: lambda path=path: ckptlab.open(path) for name, path in bundled.samples().items()}
SOURCES |= {name: case(name).open for name in ("megatron-legacy-moe-ep2-distopt", "ds3d-moe-ep2-dp4-zero2")}
# Between them, these can be written in every format.
USUAL = ("deepspeed-zero2", "hf-trainer", "megatron-dist", "megatron-legacy-moe-ep2-distopt")
each_source = pytest.mark.parametrize("name", sweep(SOURCES, USUAL))


def errors(plan):
    return plan.problems.query("severity == 'error'")["code"].tolist()


def saved(ranks):
    """Return the bytes of each state on the ranks that save any."""
    sizes = ranks[ranks["bytes"] > 0].set_index("rank").filter(like="bytes")
    return sizes.loc[:, sizes.any()].to_dict("index")


@pytest.mark.parametrize("format", WRITERS)
@each_source
def test_what_is_written_is_as_previewed_and_checks_clean(name, format, tmp_path):
    ck = SOURCES[name]()
    stage = 1 if format == "deepspeed" and ck.topology.zero_stage is None else None
    plan = ck.reshape(dp=6, zero_stage=stage, format=format)
    if errors(plan):
        with pytest.raises(CkptlabError, match="Cannot write"):
            plan.write(tmp_path / "out", progress=False)
        return
    written = ckptlab.open(plan.write(tmp_path / "out", progress=False, sync=False).path)
    assert saved(plan.ranks) == saved(written.ranks)
    if format == "torchtitan":  # it reorders each head's rows, so a rank with part of a head reads all of it
        uncut = ck.reshape(tp=1, dp=1, ep=1, format=format)
        assert plan.transfers["bytes"].sum() >= uncut.transfers["bytes"].sum()
        assert uncut.transfers["bytes"].sum() <= uncut.ranks["bytes"].sum()
    else:
        assert plan.transfers["bytes"].sum() <= plan.ranks["bytes"].sum()
    assert verdicts(written.check()) == set()


def test_a_format_brings_its_own_problems():
    ck = SOURCES["deepspeed-zero3"]()
    assert errors(ck.reshape(pp=2, zero_stage=1)) == errors(ck.reshape(pp=2, zero_stage=1, format="universal")) == []
    assert errors(ck.reshape(pp=2, zero_stage=1, format="deepspeed")) == ["no-layer-files"]
    with pytest.raises(CkptlabError, match="cannot be written as 'zip'"):
        ck.reshape(format="zip")


def test_the_format_given_to_write_wins():
    plan = SOURCES["deepspeed-zero3"]().reshape(format="dcp")
    assert [plan.write(format=format, dry_run=True).format for format in (None, "universal")] == ["dcp", "universal"]


@each_source
def test_each_layout_can_be_written_as_it_says_and_the_sources_format_comes_first(name, tmp_path):
    ck = SOURCES[name]()
    frame = ck.layouts(4, "80GB")
    rows = frame[["tp", "pp", "dp", "ep", "zero_stage", "format"]].astype(object).where(frame.notna(), None)
    plans = [ck.reshape(**row) for row in rows.to_dict("records")]
    assert [plan.topology for plan in plans if not plan.format or errors(plan)] == []
    is_own = frame["format"] == own_format(ck._index)
    assert is_own.is_monotonic_decreasing
    assert is_own[0] == (own_format(ck._index) in WRITERS)
    assert verdicts(ckptlab.check(plans[0].write(tmp_path / "out", progress=False, sync=False).path)) == set()


def test_an_import_is_costed_at_the_sources_micro_batch():
    ck = SOURCES["deepspeed-zero2"]()
    plan, saved_size = ck.reshape(format="megatron-dist"), ck.metadata["ds_config"]["train_micro_batch_size_per_gpu"]
    assert plan.memory(seq_len=64).equals(plan.memory(saved_size, 64))

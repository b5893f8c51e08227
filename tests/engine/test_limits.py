"""Limits are set for a block of code or by the environment, and change how a job is cut but not what it writes."""

import pytest
from cases import case, contents

import ckptlab
from ckptlab.basics.limits import Limits, current_limits

pytestmark = pytest.mark.filterwarnings("ignore::ckptlab.CkptlabWarning")


def test_a_block_changes_what_the_environment_set_until_it_ends(monkeypatch):
    monkeypatch.setenv("CKPTLAB_LIMITS", "task_bytes=4MiB, slice_bytes=100")
    with ckptlab.limits(slice_bytes="1kB"), ckptlab.limits(scratch_bytes=7) as inner:
        assert inner == current_limits() == Limits(task_bytes=4 * 2**20, slice_bytes=1000, scratch_bytes=7)
    assert current_limits() == Limits(task_bytes=4 * 2**20, slice_bytes=100)


def test_a_background_job_keeps_the_limits_that_it_started_under():
    with ckptlab.limits(task_bytes=5):
        job = ckptlab.background(lambda **_: current_limits().task_bytes)
    assert job.result() == 5


@pytest.mark.parametrize(("name", "value"), [("task_byte", "1"), ("task_bytes", "0"), ("task_bytes", "lots")])
def test_a_bad_limit_is_refused_by_name(monkeypatch, name, value):
    with pytest.raises(ckptlab.CkptlabError, match=f"{name}.* ckptlab.limits"), ckptlab.limits(**{name: value}):
        pass
    monkeypatch.setenv("CKPTLAB_LIMITS", f"{name}={value}")
    with pytest.raises(ckptlab.CkptlabError, match=f"{name}.* CKPTLAB_LIMITS"):
        ckptlab.check(case("torch-legacy").path)


@pytest.mark.parametrize("name", ["task_bytes", "slice_bytes", "output_slice_bytes", "scratch_bytes"])
def test_a_limit_below_one_element_still_gives_the_same_output(tmp_path, name):
    ck, options = case("torch-odd-tensors").open(), {"dtype": "fp64", "progress": False, "sync": False}
    with ckptlab.limits(**{name: 1}):
        small, findings = ck.merge(tmp_path / "small", **options), ck.check(deep=True, progress=False)
    assert contents(small.path) == contents(ck.merge(tmp_path / "usual", **options).path)
    assert list(findings["code"]) == list(ck.check(deep=True, progress=False)["code"])

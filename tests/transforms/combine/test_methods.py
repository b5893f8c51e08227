"""Each method's values: as mergekit makes them, and the same however the work is cut, shared out or interrupted."""

import json
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import forks
import pytest
import torch
from cases import assert_same, contents
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning
from ckptlab.engine import passes
from ckptlab.errors import CancelledError
from ckptlab.transforms.combine import top_k

SAVED = {}
for key, tensor in load_file(Path(__file__).with_name("mergekit.safetensors")).items():
    SAVED.setdefault(key.split("/")[0], {})[key.split("/")[1]] = tensor
SETTINGS = {
    "linear": {"weights": [3, -1]},
    "slerp": {"t": 0.4},
    "task_arithmetic": {"weights": [0.7, -0.2]},
    "ties": {"weights": [0.7, 0.4], "density": 0.3},
    "dare_linear": {"density": 0.3, "seed": 5},
    "dare_ties": {"density": 0.3, "seed": 5},
}
QUIET = {"progress": False, "sync": False, "overwrite": True}


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(base, *tuned):
    for name, state in {"base": base, **dict(enumerate(tuned))}.items():
        save_file(state, f"{name}.safetensors")


def run(method, count=2, out="out", **options):
    base = {} if method in ("linear", "slerp") else {"base": "base.safetensors"}
    return ckptlab.combine([f"{at}.safetensors" for at in range(count)], out, method, **base, **QUIET | options)


def combined(method, count=2, **options):
    return {name: one.clone() for name, one in load_file(run(method, count, **options).files[0]).items()}


def save_random(dtype=torch.bfloat16, shapes=((37, 29), (301,), (3, 5, 7), (), (0, 4))):
    torch.manual_seed(0)
    base = {f"w{at}": torch.randn(shape).to(dtype) for at, shape in enumerate(shapes)}
    tuned = [{name: (one + torch.randn(one.shape) / 30).to(dtype) for name, one in base.items()} for _ in range(2)]
    save(base, *tuned)
    return base, *tuned


@pytest.mark.parametrize("recipe", [label for label in SAVED if "method" in label])
def test_the_result_is_mergekits(recipe):
    save(*(SAVED[label] for label in ("base", "0", "1", "2")))
    options = json.loads(recipe)
    got = combined(count=len(options.get("weights", "ab")), **options)
    torch.testing.assert_close(got, SAVED[recipe], rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("method", SETTINGS)
def test_the_bytes_do_not_depend_on_tasks_or_workers_and_are_rounded_once(method):
    states = save_random()
    whole = combined(method, **SETTINGS[method])
    with ckptlab.limits(task_bytes=1500, slice_bytes=400, output_slice_bytes=500), ThreadPoolExecutor(3) as pool:
        assert_same(combined(method, executor=pool, **SETTINGS[method]), whole)
    save(*({name: one.float() for name, one in state.items()} for state in states))
    assert_same({name: one.bfloat16() for name, one in combined(method, **SETTINGS[method]).items()}, whole)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("density", [1e-9, 0.37, 0.999])
def test_ties_keeps_an_exact_count_and_the_first_of_equals(set_limits, monkeypatch, dtype, density):
    monkeypatch.setattr(top_k, "LEAST_SECTION", 20)  # so that chunks and sections end at different places
    set_limits(task_bytes=4000, slice_bytes=1000)
    base, tuned, _ = save_random(dtype, [(37, 29), (200,), (5,), (), (3, 11, 41)])
    tuned["w1"], base["w1"] = torch.tensor([1, -1], dtype=dtype).repeat(100), torch.zeros(200, dtype=dtype)
    tuned["w2"] = base["w2"].clone()
    save(base, tuned)
    wide = torch.promote_types(dtype, torch.float32)
    for name, got in combined("ties", 1, density=density, dtype=wide).items():
        start = base[name].to(wide).flatten()
        delta, want = tuned[name].to(wide).flatten() - start, start.clone()
        kept = delta.abs().argsort(descending=True, stable=True)[: max(1, int(density * len(delta)))]
        want[kept] += delta[kept]
        assert torch.equal(got.flatten(), want), name


def test_a_drawn_vote_goes_to_the_positive_side():
    save({"w": torch.zeros(3)}, {"w": torch.tensor([1.0, -1, 0])}, {"w": torch.tensor([-1.0, 1, -2])})
    assert combined("ties")["w"].tolist() == [1, 1, -2]


def test_dare_draws_apart_for_each_element_tensor_model_and_seed():
    def state(value):
        return {name: torch.full((200, 200), value) for name in "ab"}

    save(state(0.0), state(1.0), state(2.0))
    a, b = (one.mul(0.25).int() for one in combined("dare_linear", density=0.25).values())  # a bit for each model
    other = combined("dare_linear", density=0.25, seed=1)["a"].mul(0.25).int()
    assert a.unique().tolist() == [0, 1, 2, 3]
    first = a & 1
    pairs = [first & a >> 1, first & b, first & other, first[1:] & first[:-1], first[:, 1:] & first[:, :-1]]
    for kept, chance in [(first, 0.25), (a >> 1, 0.25), *((pair, 0.25**2) for pair in pairs)]:
        assert abs(kept.float().mean() - chance) < 4 * math.sqrt(chance * (1 - chance) / kept.numel())
    save(state(0.0), state(1.0), state(-2.0))
    assert torch.equal(combined("dare_ties", density=0.25)["a"], torch.tensor([0.0, 4, -8, -8])[a])


@pytest.mark.parametrize("method", SETTINGS)
def test_a_nan_stays_in_its_place_and_is_told_and_a_mask_stays_a_mask(method):
    base, first, second = save_random(shapes=[(64,)])
    first["w0"][7] = torch.nan
    mask = torch.tensor([0, -torch.inf]).repeat(8)
    save(*(state | {"mask": mask} for state in (base, first, second)))
    with pytest.warns(CkptlabWarning, match="NaN or infinity in .*w0"):
        got = combined(method, **SETTINGS[method] | ({"weights": [2, 1]} if method == "linear" else {}))
    assert (~got["w0"].isfinite()).nonzero().tolist() == [[7]]
    assert torch.equal(got["mask"], mask)


@pytest.fixture
def scanned(monkeypatch):
    """The number of scans in each pass that reads anything."""
    counts, run_scans = [], passes.run_scans
    monkeypatch.setattr(passes, "run_scans", lambda *args: counts.append(len(args[1])) or run_scans(*args))
    return counts


def test_a_killed_job_keeps_what_its_passes_found_and_wrote(set_limits, scanned):
    victim = """if True:
        import os, sys, ckptlab
        stop = lambda done, total: done >= float(sys.argv[1]) * total and os.kill(os.getpid(), 9)
        models, options = ["0.safetensors", "1.safetensors"], {"sync": False, "overwrite": True, "progress": stop}
        ckptlab.combine(models, "out", "ties", base="base.safetensors", density=0.3, **options)
    """
    save_random(shapes=[(20, 20)] * 8)
    set_limits(task_bytes=2000)
    for share in ("0.4", "0.9"):  # in the second pass, and in the writing
        assert forks.status(victim, share, CKPTLAB_LIMITS="task_bytes=2000") == -signal.SIGKILL
    assert run("ties", density=0.3).resumed_bytes > 0
    assert scanned == []
    assert contents(Path("out")) == contents(run("ties", out="unbroken", density=0.3).path)


def test_progress_rises_once_through_all_passes_and_a_pass_can_be_cancelled(set_limits):
    save_random()
    set_limits(task_bytes=2000)
    seen, cancel = [], threading.Event()
    result = run("ties", density=0.3, progress=lambda *both: seen.append(both))
    assert seen == sorted(seen) and seen[-1] == (result.bytes, result.bytes) and len({one for _, one in seen}) == 1
    before = sorted(os.listdir())
    with pytest.raises(CancelledError, match="Measuring"):
        run("ties", out="other", density=0.3, cancel=cancel, progress=lambda *_: cancel.set())
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    "options",
    [{"overwrite": False}, {"out": "0.safetensors"}, {"format": "hf"}, {"keep_dtype": "x"}, {"device": "cuda:99"}],
)
def test_a_refusal_comes_before_any_pass(scanned, options):
    save_random()
    run("linear")
    with pytest.raises(CkptlabError):
        run("ties", density=0.5, **options)
    assert scanned == []

"""The device pipeline, on the CPU, on a GPU where there is one, and on a stand-in whose copies land late."""

import subprocess
import sys
import threading
import warnings
import zlib

import pandas as pd
import pytest
import quantised
import torch
from cases import assert_same, case, identical
from safetensors.torch import load_file, save_file

import ckptlab
from ckptlab import CkptlabError, CkptlabWarning
from ckptlab.engine import arrays, streams
from ckptlab.engine.options import JobOptions
from ckptlab.engine.scan import Scan, run_scans
from ckptlab.storage.dtypes import itemsize
from ckptlab.view.expressions import stored
from ckptlab.view.lowering import read_plan

SOURCE = case("ds3d-autotp-llama-tp2-dp2-zero2")
IN_BF16 = {name: value.bfloat16() for name, value in SOURCE.weights().items()}


class LateStream(streams.DeviceStream):
    """As on a GPU, a download lands, and an upload lets go of its buffer, only when an event is awaited."""

    used = None
    room = 2**40  # the bytes of the largest upload that fits
    error = 0

    def __init__(self, name):
        super().__init__("cpu")
        self.name, self.uploads, self.downloads = name, [], []

    def upload(self, host):
        if self.name == "cpu":
            return super().upload(host)
        if host.nbytes > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        self.used.add(self.name)
        self.uploads.append((host, host.clone()))
        return host + self.error if self.error else host.clone()

    def download(self, result, host):
        if self.name == "cpu":
            return super().download(result, host)
        host.view(-1).view(torch.uint8).fill_(0x55)
        return self.downloads.append((result, host))

    def wait(self):
        assert all(identical(host, sent) for host, sent in self.uploads)
        for result, host in self.downloads:
            host.copy_(result)
        self.uploads, self.downloads = [], []


@pytest.fixture(autouse=True)
def small_slices(set_limits):
    set_limits(task_bytes=3000, slice_bytes=700, output_slice_bytes=700)
    set_limits(gpu_slice_bytes=2048, least_gpu_slice_bytes=256)


@pytest.fixture
def late(monkeypatch):
    stream = type("DeviceStream", (LateStream,), {"used": set()})
    monkeypatch.setattr(streams, "DeviceStream", stream)
    monkeypatch.setattr(streams, "count_gpus", lambda: 2)
    return stream


@pytest.fixture(params=["cpu", "late", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param == "late":
        request.getfixturevalue("late")
    return "cpu" if request.param == "cpu" else "cuda"


def cast(tmp_path, device):
    result = SOURCE.open().merge(tmp_path / "out", "bf16", device=device, progress=False, sync=False)
    assert_same(load_file(result.files[0]), IN_BF16)
    return result


def test_a_cast_runs_where_it_was_asked_to(tmp_path, device):
    assert cast(tmp_path, device).device == device


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
@pytest.mark.parametrize("source", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("target", [torch.float16, torch.bfloat16, torch.float32])
def test_casts_equal_torchs_bit_for_bit(tmp_path, source, target):
    ties = (torch.arange(0x3F80_0000, 0x3F84_0000, 0x800, dtype=torch.int32)).view(torch.float32)
    edges = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, 1e-45, 6e-8, 2.9e-8, 65000.0])
    values = torch.cat([ties, edges, torch.randn(2000) * torch.logspace(-40, 3, 2000)]).to(source)
    torch.save({"w": values}, tmp_path / "file.pt")
    result = ckptlab.open(tmp_path / "file.pt").merge(tmp_path / "out", target, progress=False, sync=False)
    assert_same(load_file(result.files[0]), {"w": values.to(target)})


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
@pytest.mark.parametrize(("source", "target"), sorted(arrays.PLAIN))
def test_a_plain_cast_equals_torchs_on_every_kind_of_value(tmp_path, set_limits, source, target):
    set_limits(task_bytes=2**20, slice_bytes=2**14, output_slice_bytes=2**14)
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    if itemsize(source) == 2:
        values = values.view(getattr(torch, source))
    else:  # each bf16, and what lies at and beside the tie above it
        low = torch.tensor([[0], [0x7FFF], [0x8000], [0x8001]], dtype=torch.int32)
        values = (values.float().view(torch.int32) | low).view(torch.float32).to(getattr(torch, source))
        values = torch.cat([values, values * (1 + 2**-40)]).flatten()  # fp64 is rounded twice, by way of fp32
    target = getattr(torch, target)
    values = values[values.to(target).isfinite() | ~values.isfinite()]
    state = {"all": values, "finite": values[values.isfinite()], "masked": values[~values.isnan()]}
    save_file(state, tmp_path / "in.safetensors")
    result = ckptlab.open(tmp_path / "in.safetensors").merge(tmp_path / "out", target, progress=False, sync=False)
    got = load_file(result.files[0])
    want = {name: one.to(target) for name, one in state.items()}
    if source == "float64":  # torch's own bits for such a NaN depend on where in its loop the element falls
        for tensors in (got, want):
            tensors["all"][tensors["all"].isnan()] = torch.nan
    assert all(torch.equal(got[name].view(torch.uint8), want[name].view(torch.uint8)) for name in state)
    assert sorted(result.non_finite) == ["all", "masked"]


@pytest.mark.parametrize("value", [3.4e38, -3.4e38])
def test_a_value_that_overflows_bf16_is_refused(tmp_path, value):
    save_file({"w": torch.tensor([1, torch.inf, value])}, tmp_path / "in.safetensors")
    with pytest.raises(CkptlabError, match=r"'w' holds 3\.4e\+38, which overflows bfloat16"):
        ckptlab.open(tmp_path / "in.safetensors").merge(tmp_path / "out", "bf16", progress=False)


def test_a_cast_to_bf16_needs_no_torch_however_large(tmp_path):
    script = """if True:
        import sys, ckptlab
        with ckptlab.limits(gpu_from_bytes=1):
            ckptlab.open(sys.argv[1]).merge(sys.argv[2], "bf16", progress=False, sync=False)
        print("torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script, SOURCE.path, tmp_path], text=True) == "False\n"
    assert_same(load_file(tmp_path / "model.safetensors"), IN_BF16)


@pytest.mark.parametrize("codes", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scales", [torch.float32, torch.bfloat16])
def test_decoding_fp8_to_bf16_needs_no_torch_and_equals_torchs(tmp_path, codes, scales):
    torch.manual_seed(0)
    every = torch.arange(256, dtype=torch.uint8)
    every = every[every.view(codes).float().isfinite()]
    weight, scale = every[torch.randint(len(every), (300, 200))].view(codes), torch.rand(3, 2).to(scales)
    save_file({"proj.weight": weight, "proj.weight_scale_inv": scale}, tmp_path / "in.safetensors")
    script = """if True:
        import sys, ckptlab
        with ckptlab.limits(task_bytes=30_001, slice_bytes=7000):
            ckptlab.open(sys.argv[1]).merge(sys.argv[2], "bf16", dequantize=True, progress=False, sync=False)
        print("torch" in sys.modules)
    """
    command = [sys.executable, "-W", "ignore", "-c", script, tmp_path / "in.safetensors", tmp_path / "out"]
    assert subprocess.check_output(command, text=True) == "False\n"
    want = weight.float() * scale.float().repeat_interleave(128, 0).repeat_interleave(128, 1)[:300, :200]
    assert_same(load_file(tmp_path / "out/model.safetensors"), {"proj.weight": want.bfloat16()})


def test_an_average_is_the_same_on_every_device(tmp_path, device):
    result = ckptlab.average([SOURCE.open()] * 2, tmp_path / "out", [3, 7], device=device, progress=False)
    want = {name: w * 0.3 + w * 0.7 for name, w in SOURCE.weights().items()}
    assert_same(load_file(result.files[0]), want)
    assert result.device == device


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "linear", "weights": [0.3, 0.9]},
        {"method": "slerp", "t": 0.3},
        {"method": "task_arithmetic", "weights": [0.3, -0.9], "scale": 0.7},
        {"method": "ties", "weights": [0.3, 0.9], "density": 0.3},
        {"method": "dare_linear", "density": 0.3, "seed": 1},
        {"method": "dare_ties", "density": 0.3, "seed": 1, "normalize": True},
    ],
    ids=lambda settings: settings["method"],
)
def test_a_combination_is_the_same_on_every_device(tmp_path, device, settings):
    torch.manual_seed(0)
    *models, base = paths = [tmp_path / f"{name}.safetensors" for name in ("a", "b", "base")]
    for path in paths:  # the grid has many equal magnitudes
        state = {"plain": torch.randn(31, 17), "grid": torch.randn(900).mul(4).round().bfloat16()}
        save_file(state | {"mask": torch.tensor([1, -torch.inf]), "scalar": torch.randn(())}, path)
    options = {**settings, "base": None if settings["method"] in ("linear", "slerp") else base, "progress": False}
    with pytest.warns(CkptlabWarning, match="infinity in '?mask") as warned:
        result = ckptlab.combine(models, tmp_path / "out", device=device, sync=False, **options)
        with ckptlab.limits(task_bytes=2**20, slice_bytes=2**20):
            want = ckptlab.combine(models, tmp_path / "want", device="cpu", sync=False, **options)
    assert (result.device, len(warned)) == (device, 2)  # a pass that falls back to the CPU warns too
    assert_same(load_file(result.files[0]), load_file(want.files[0]))


def two_models(folder, dtype):
    """Save two models with magnitudes from the subnormal up, and return their paths."""
    torch.manual_seed(0)
    for path in (paths := [folder / f"{name}.safetensors" for name in "ab"]):
        state = {"wide": torch.randn(3000) * torch.logspace(-44, 30, 3000), "rows": torch.randn(61, 37)}
        state |= {"mask": torch.tensor([-0.0, 1, -torch.inf]), "scalar": torch.randn(()), "empty": torch.ones(0, 3)}
        save_file({name: value.to(dtype) for name, value in state.items()}, path)
    return paths


@pytest.mark.filterwarnings("ignore:.*NaN or infinity")
@pytest.mark.parametrize(("dtype", "wanted"), [(torch.bfloat16, None), (torch.float32, None), (torch.float32, "bf16")])
def test_an_average_or_combination_in_numpy_needs_no_torch_and_has_its_bytes(tmp_path, late, dtype, wanted):
    script = """if True:
        import sys, ckptlab
        def run(a, b, out, device, dtype):
            options = {"device": device, "dtype": dtype or None, "progress": False, "sync": False}
            with ckptlab.limits(task_bytes=5000, slice_bytes=700, output_slice_bytes=700):
                return [
                    ckptlab.average([a, b, a], f"{out}/average", [3, 7, 1], **options),
                    ckptlab.combine([a, b], f"{out}/linear", weights=[0.3, 0.9], **options),
                    ckptlab.combine([a, b], f"{out}/slerp", "slerp", t=0.3, **options),
                ]
        if __name__ == "__main__":
            print([list(result.non_finite) for result in run(*sys.argv[1:])], "torch" in sys.modules)
    """
    paths, names = two_models(tmp_path, dtype), {"__name__": "by_torch"}
    command = [sys.executable, "-W", "ignore", "-c", script, *paths, tmp_path / "numpy", "auto", wanted or ""]
    assert subprocess.check_output(command, text=True) == f"{[['mask']] * 3} False\n"
    exec(script, names)
    assert {result.device for result in names["run"](*paths, tmp_path / "torch", "cuda", wanted)} == {"cuda"}
    for method in ("average", "linear", "slerp"):
        ours, theirs = (tmp_path / library / method / "model.safetensors" for library in ("numpy", "torch"))
        assert ours.read_bytes() == theirs.read_bytes()


def test_a_combination_that_overflows_bf16_is_refused(tmp_path):
    save_file({"w": torch.tensor([1, 2.0**127]).bfloat16()}, path := tmp_path / "in.safetensors")
    with pytest.raises(CkptlabError, match="overflows bfloat16"):
        ckptlab.combine([path, path], tmp_path / "out", weights=[1, 0.999], normalize=False, progress=False)


def test_auto_takes_a_gpu_for_a_large_average(tmp_path, late, set_limits):
    set_limits(gpu_from_bytes=100)
    assert ckptlab.average([SOURCE.open()] * 2, tmp_path / "out", progress=False, sync=False).device == "cuda"
    assert late.used == {"cuda"}


@pytest.mark.parametrize("name", quantised.DECODED)
def test_dequantising_is_the_same_on_every_device(tmp_path, device, name):
    ck = ckptlab.open(quantised.folder(name))
    result = ck.merge(tmp_path / "out", "fp32", dequantize=True, device=device, **quantised.QUIET)
    assert_same(load_file(result.files[0]), {key: value.float() for key, value in quantised.truth(name).items()})
    assert result.device == device


def test_quantising_is_the_same_on_every_device(tmp_path, device):
    name, ck = f"{quantised.MODULE}.weight", ckptlab.open(quantised.INPUTS / "fp8/truth.safetensors")
    result = ck.merge(tmp_path / "out", quantize="fp8", device=device, **quantised.QUIET)
    quantised.assert_nearest(load_file(result.files[0]), name, ck.tensor(name))
    assert result.device == device


def test_statistics_and_diffs_are_the_same_on_every_device(tmp_path, device):
    values = torch.randn(5000, generator=torch.manual_seed(0))
    a = {"balanced": torch.cat([values[:50], -values[:50]]), "offset": values + 1000, "half": values.bfloat16()}
    a |= {"broken": torch.tensor([1, torch.nan, torch.inf, 0]), "steps": torch.arange(9), "flags": values > 0}
    b = a | {"offset": a["offset"].flip(0), "half": a["half"] * 2, "balanced": a["balanced"].half()}
    for name, state in {"a": a, "b": b}.items():
        save_file(state, tmp_path / f"{name}.safetensors")
    ck = ckptlab.open(tmp_path / "a.safetensors")
    with warnings.catch_warnings(action="error"):  # a fall back to the CPU warns
        found = ck.stats(device=device, progress=False).set_index("name")
        kinds = ckptlab.diff(ck, tmp_path / "b.safetensors", device=device, progress=False).set_index("name")["kind"]
        assert sum(ck.plot.histogram("offset", device=device, progress=False).data[0].y) == 5000
    for name in ("balanced", "offset", "half", "steps", "flags"):
        want = [a[name].double().mean().item(), a[name].double().std(correction=0).item()]
        assert found.loc[name, ["mean", "std"]].tolist() == pytest.approx(want, rel=1e-5, abs=1e-6)
    assert found.loc["broken", ["zeros", "nans", "infs"]].tolist() == [1, 1, 1]
    assert kinds[["offset", "half", "balanced", "broken"]].tolist() == ["reordered", "scaled", "rounding", "equal"]


def test_a_history_is_the_same_on_every_device(tmp_path, device, monkeypatch):
    run, found = case("ds-run-three-tags").path, []
    for at, where in enumerate([device, "cpu"]):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / str(at)))
        with warnings.catch_warnings(action="error"):
            found.append(ckptlab.open_run(run).history(device=where, progress=False))
    assert found[0][["update", "adam_ratio"]].gt(0).any().all()
    pd.testing.assert_frame_equal(*found, rtol=1e-3)


@pytest.mark.parametrize("figure", range(8))
def test_a_gpu_that_gets_one_statistic_wrong_is_not_believed(tmp_path, late, set_limits, figure):
    set_limits(gpu_slice_bytes=2**24, task_bytes=2**24, slice_bytes=2**20)
    values = torch.randn(2**20, generator=torch.manual_seed(0))
    save_file({"w": values}, tmp_path / "w.safetensors")

    def download(stream, result, host):
        result[figure] += stream.name != "cpu"
        LateStream.download(stream, result, host)

    late.download = download
    with pytest.warns(CkptlabWarning, match="different values"):
        found = ckptlab.open(tmp_path / "w.safetensors").stats(device="cuda", progress=False)
    assert found.loc[0, "numel"] == 2**20
    assert found.loc[0, ["mean", "std"]].tolist() == pytest.approx(
        [values.mean().item(), values.std().item()], abs=1e-5
    )


def test_a_fold_ignores_the_setting_that_lets_products_lose_digits(tmp_path, device, set_limits):
    set_limits(task_bytes=2**17, slice_bytes=2**16, output_slice_bytes=2**16, gpu_slice_bytes=2**16)
    w, a, b = (torch.randn(shape, generator=torch.manual_seed(1)) for shape in [(256, 256), (64, 256), (256, 64)])
    live = {"x.base_layer.weight": w, "x.lora_A.default.weight": a, "x.lora_B.default.weight": b}
    save_file(live, tmp_path / "live.safetensors")
    options = {"lora": "fold", "adapter_config": {"lora_alpha": 64, "use_rslora": False}, "progress": False}
    torch.set_float32_matmul_precision("medium")
    try:
        result = ckptlab.open(tmp_path / "live.safetensors").merge(tmp_path / "out", device=device, **options)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert result.device == device
    want = (w.double() + b.double() @ a.double()).float()
    torch.testing.assert_close(load_file(result.files[0])["x.weight"], want, rtol=2e-7, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_job_on_one_gpu_leaves_the_others_alone(tmp_path):
    script = """if True:
        import sys, ckptlab, torch
        ckptlab.open(sys.argv[1]).merge(sys.argv[2], "bf16", device="cuda:1", progress=False)
        print([torch._C._cuda_hasPrimaryContext(index) for index in (0, 1)])
    """
    said = subprocess.check_output([sys.executable, "-c", script, SOURCE.path, tmp_path / "out"], text=True)
    assert said == "[False, True]\n"


def test_several_gpus_share_the_work(tmp_path, late, monkeypatch):
    monkeypatch.setattr("ckptlab.engine.executors.threads", lambda remote: 2)
    both = threading.Barrier(2)  # or one quick worker might do it all

    def start(stream, name):
        LateStream.__init__(stream, name)
        if name != "cpu" and not late.used:
            both.wait(10)

    late.__init__ = start
    assert cast(tmp_path, ["cuda:0", "cuda:1"]).device == "cuda:0,cuda:1"
    assert late.used == {"cuda:0", "cuda:1"}


def test_auto_takes_a_gpu_only_for_much_arithmetic(tmp_path, late, set_limits):
    def merge(name, dtype):
        return SOURCE.open().merge(tmp_path / name, dtype, progress=False, sync=False)

    assert "too small" in merge("small", "fp16").device_reason
    set_limits(gpu_from_bytes=100)
    assert "plain copies" in merge("plain", None).device_reason
    assert "bf16 casts" in merge("bf16", "bf16").device_reason
    assert late.used == set()
    assert merge("large", "fp16").device == "cuda"


def test_little_gpu_memory_shrinks_the_tasks(tmp_path, late):
    late.room = 600
    assert cast(tmp_path, "cuda:1").device == "cuda:1"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [({"room": 10}, "out of memory"), ({"error": 1}, "different values"), ({"wait": lambda _: None}, "different")],
    ids=["full", "wrong", "unawaited"],
)
def test_a_gpu_that_fails_gives_way_to_the_cpu(tmp_path, late, fault, reason):
    for key, value in fault.items():
        setattr(late, key, value)
    with pytest.warns(CkptlabWarning, match=reason):
        result = cast(tmp_path, "cuda")
    assert (result.device, reason in result.device_reason) == ("cpu", True)


@pytest.mark.parametrize("wanted", ["cuda", ["cuda:0"], [], ["cpu", "cuda"], "cuda:01"])
def test_a_device_that_is_not_there_is_refused(tmp_path, monkeypatch, wanted):
    monkeypatch.setattr(streams, "count_gpus", lambda: 0)
    with pytest.raises(CkptlabError, match=r"sees 0 GPUs|option device="):
        cast(tmp_path, wanted)


def test_a_scan_sees_every_element_once_and_in_order(device):
    view, truth = SOURCE.open()._view, SOURCE.weights()
    inputs = [(view.tensor(name),) for name in truth]
    scans = [Scan(torch.amax, one) for one in inputs] + [Scan(zlib.crc32, one, raw=True) for one in inputs]
    flat, reached = [value.flatten() for value in truth.values()] * 2, [0] * len(scans)
    for scan, start, stop, result in run_scans("", scans, view.files, JobOptions(device, False)):
        part = flat[scan][start:stop]
        assert result == (zlib.crc32(part.numpy()) if scans[scan].raw else part.max())
        assert reached[scan] == start
        reached[scan] = stop
    assert reached == [len(values) for values in flat]


@pytest.mark.parametrize("name", ["dcp-fsdp2-dp2-tp2", "ds3d-llama-tp2-pp1-dp3-zero1", "torch-odd-tensors"])
def test_a_part_of_a_read_plan_is_that_part_of_its_bytes(name):
    index = case(name).open()._index
    for tensor in index.table.select().values():
        whole = read_plan(stored(index, tensor))
        start, stop = sorted(torch.randint(whole.numel + 1, (2,), generator=torch.manual_seed(tensor)).tolist())
        want = whole.read()[start * itemsize(whole.dtype) : stop * itemsize(whole.dtype)]
        assert whole.span(start, stop).read().tobytes() == want.tobytes()


def test_a_raw_scan_needs_no_torch():
    script = """if True:
        import sys, zlib
        from ckptlab.engine.scan import JobOptions, Scan, run_scans
        from ckptlab.formats import detect
        from ckptlab.view.reads import ReadPlan
        index = detect.read(sys.argv[1])
        scan = Scan(zlib.crc32, (ReadPlan.of_bytes(index.records[0], 0, 8),), raw=True)
        print(len(list(run_scans("", [scan], index.sources, JobOptions(progress=False)))), "torch" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", script, SOURCE.path], text=True) == "1 False\n"

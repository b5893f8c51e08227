"""A verdict must name the right cause, and be of the files as they are now."""

import shutil

import pytest

import ckptlab
from ckptlab import bundled

NAN = {"bfloat16": b"\xff\x7f", "float16": b"\xff\x7f"}
# A CPU makes the first, and CUDA the second, which integer rounding to bf16 would turn into a zero.
FLOAT32_NANS = [b"\x00\x00\xc0\xff", b"\xff\xff\xff\x7f"]


def fill_with_nan(run, patterns):
    """Every master and weight, in place. The CRCs are left as they were."""
    index = ckptlab.open(run)._index
    places = set()
    pieces = index.table.pieces()
    for tensor, number in zip(pieces.tensor, pieces.record, strict=True):
        info, record = index.table.tensors[tensor], index.records[number]
        if info.state in ("master", "weight"):
            with record.file.open() as handle:
                places.add((record.file.path, record.locate(handle), record.disk_bytes, patterns[info.dtype]))
    for path, start, size, pattern in places:
        with open(path, "r+b") as file:
            file.seek(start)
            file.write(pattern * (size // len(pattern)))


@pytest.mark.parametrize("nan", FLOAT32_NANS)
@pytest.mark.parametrize("sample", ["deepspeed-zero2", "deepspeed-3d-gpt"])
def test_nan_in_a_master_and_its_weight_is_a_diverged_run(sample, nan, tmp_path):
    run = shutil.copytree(bundled.samples()[sample], tmp_path / "run")
    fill_with_nan(run, NAN | {"float32": nan})
    for deep in (False, True):
        found = ckptlab.open(run).check(deep, progress=False).query("severity != 'info'")
        assert set(found["code"]) - {"bad-checksum"} == {"not-finite"}


@pytest.mark.parametrize("harm", [shutil.rmtree, lambda run: next(run.rglob("*optim_states.pt")).write_bytes(b"new")])
def test_a_report_on_a_step_that_has_since_changed_says_so(harm, tmp_path):
    run = shutil.copytree(bundled.samples()["deepspeed-zero2"], tmp_path / "run")
    checkpoint = ckptlab.open(run)
    harm(run)
    assert checkpoint.check()["code"].tolist() == ["changed-file"]
    assert "1 error" in checkpoint.report(tmp_path / "report.md").read_text()

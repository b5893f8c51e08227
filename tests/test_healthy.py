"""Sound checkpoints get no error, whichever Python reads them. These tests need no torch."""

import io
import zipfile

import pytest
from cases import CASES, case
from damage import verdicts

import ckptlab
from ckptlab import bundled
from ckptlab.storage.containers.torch_save import zip_records
from ckptlab.storage.files import File

EXPECTED = {
    "ds3d-bloom-tp2-pp2-dp2-drift": {("warning", "replicas-differ")},
    "torch-odd-tensors": {("error", "not-finite")},
}


@pytest.mark.parametrize("source", CASES, ids=lambda one: one.name)
def test_healthy_checkpoints_pass(source):
    ck = source.open()
    assert verdicts(ck.check()) == set()
    assert verdicts(ck.check(deep=True, progress=False)) == EXPECTED.get(source.name, set())


@pytest.mark.parametrize("name", bundled.samples())
def test_a_deep_check_passes_the_samples(name):
    assert verdicts(ckptlab.check(bundled.samples()[name], deep=True, progress=False)) == set()


def test_zips_of_one_size_that_lie_end_to_end_are_each_listed(tmp_path):
    """Counted from the file's start, each one's ZIP64 locator points at the end record of the first."""
    one = case("hf-sharded-bin").file("*.bin").read_bytes()
    members = zipfile.ZipFile(io.BytesIO(one)).infolist()
    assert one[-42:-38] == b"PK\x06\x07"
    (path := tmp_path / "data").write_bytes(one * 3)
    with File.local(str(path), path.stat()).open() as handle:
        found = [(record.start, record.crc) for _, record in zip_records(handle)]
    assert found == [(n * len(one) + member.header_offset, member.CRC) for n in (2, 1, 0) for member in members]

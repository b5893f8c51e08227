"""Any region of any chain of expressions equals that slice of the same steps done eagerly in torch."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import torch
from cases import case, identical, raw
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import ckptlab
from ckptlab.core.regions import spans
from ckptlab.core.shards import Shard
from ckptlab.engine.devices import Device
from ckptlab.engine.segments import OutputFile
from ckptlab.engine.sharing import Shared
from ckptlab.engine.tasks import Plan, TaskRange
from ckptlab.engine.tensors import read_tensor
from ckptlab.transforms.average import WeightedSum
from ckptlab.transforms.lora.updates import LowRankUpdate
from ckptlab.view import expressions as ex

# Tensor parallelism, ZeRO's flat partitions and both at once.
pytestmark = pytest.mark.filterwarnings("ignore:Generating overly large repr")
SOURCES = [case(name) for name in ("dcp-fsdp2-dp2-tp2", "ds3d-llama-tp2-pp1-dp3-zero1", "ds-zero3-lora-dp3")]
LEAVES = [
    (view.tensor(name), truth)
    for one, view in ((one, one.open()._view) for one in SOURCES)
    for name, truth in sorted(one.weights().items())
    if truth.ndim
]


def box_of(draw, shape):
    offset = tuple(draw(st.integers(0, length - 1)) for length in shape)
    size = tuple(draw(st.integers(1, length - start)) for start, length in zip(offset, shape, strict=True))
    return offset, size, tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))


def sliced(draw, lazy, eager):
    offset, size, slices = box_of(draw, lazy.shape)
    return lazy.part(offset, size), eager[slices]


def flattened(draw, lazy, eager):
    (start,), (count,), _ = box_of(draw, (lazy.numel,))
    return ex.flat(lazy, start, start + count), eager.flatten()[start : start + count]


def joined(draw, lazy, eager):
    axis = draw(st.integers(0, eager.ndim - 1))
    runs = [box_of(draw, (lazy.shape[axis],))[:2] for _ in range(draw(st.integers(1, 3)))]
    parts = [(ex.narrow(lazy, axis, start, n), eager.narrow(axis, start, n)) for (start,), (n,) in runs]
    return ex.concat([one for one, _ in parts], axis), torch.cat([one for _, one in parts], axis)


def padded(draw, lazy, eager):
    grown = torch.cat([eager, eager.new_zeros(draw(st.integers(1, 3)), *eager.shape[1:])])
    return ex.sharded(lazy, Shard.entire(grown.shape)), grown


def permuted(draw, lazy, eager):
    axes = tuple(draw(st.permutations(range(eager.ndim))))
    return ex.permute(lazy, axes), eager.permute(axes)


def reshaped(draw, lazy, eager):
    shape = list(lazy.shape[draw(st.integers(1, eager.ndim)) :])
    for _ in range(draw(st.integers(0, 2))):
        rest = lazy.numel // math.prod(shape)
        shape.insert(0, draw(st.sampled_from([n for n in range(1, rest + 1) if rest % n == 0])))
    shape = (lazy.numel // math.prod(shape), *shape)
    return ex.reshape(lazy, shape), eager.reshape(shape)


def cast(draw, lazy, eager):
    dtype = draw(st.sampled_from(["bfloat16", "float32", "float64"]))
    return ex.cast(lazy, dtype), eager.to(getattr(torch, dtype))


def averaged(draw, lazy, eager):
    lazy, eager = ex.cast(lazy, "float32"), eager.float()
    return ex.Map(lazy.shape, "float32", WeightedSum((0.3, 0.9)), inputs=(lazy, lazy)), eager * 0.3 + eager * 0.9


def folded(draw, lazy, eager):
    """Its factors have rank 1 and few digits, so that the order of a sum cannot change the result."""
    if eager.ndim != 2:
        return lazy, eager
    lazy, eager = ex.cast(ex.cast(lazy, "bfloat16"), "float64"), eager.bfloat16().double()
    inputs, axes = (lazy, ex.narrow(lazy, 1, 0, 1), ex.narrow(lazy, 0, 0, 1)), ((0, 1), (0, None), (None, 1))
    update = ex.Map(lazy.shape, "float64", LowRankUpdate(2.0, False), axes, inputs=inputs)
    return update, eager + 2 * eager[:, :1] * eager[:1]


@st.composite
def chains(draw):
    lazy, eager = draw(st.sampled_from(LEAVES))
    steps = st.sampled_from([sliced, flattened, joined, padded, permuted, reshaped, cast, averaged, folded])
    for step in draw(st.lists(steps, max_size=6)):
        lazy, eager = step(draw, lazy, eager)
    return lazy, eager


def same(a, b):
    return identical(a + 0, b + 0)  # which zero an exact cancellation gives is torch's own affair


@settings(max_examples=400, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(chains(), st.data())
def test_any_region_equals_that_slice_of_the_eager_result(chain, data):
    lazy, eager = sliced(data.draw, *chain)
    assert same(read_tensor(lazy), eager)


@settings(max_examples=80, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(chains(), st.integers(200, 4000), st.booleans())
def test_a_chain_is_written_whole_however_its_tasks_are_cut(chain, limit, is_exact):
    (lazy, eager), written = chain, bytearray()

    @contextlib.contextmanager
    def opened(number, offset, count):
        assert offset == len(written) or not count
        yield SimpleNamespace(write=written.extend, receipt="")

    plan = Shared(Plan([OutputFile("", [b"odd", lazy])], is_exact))
    with ckptlab.limits(task_bytes=limit, output_slice_bytes=limit // 3):
        device = Device("cpu")
        for start, stop in spans(0, 3 + lazy.nbytes, limit):
            task = TaskRange(plan, 0, 1, start, stop - start, SimpleNamespace(open=opened)).made()
            assert all(step.nbytes <= limit for step in task.steps)
            task.run(device)
            assert len(written) == stop or not is_exact
    written = written.removeprefix(b"odd")
    assert len(written) == len(raw(eager))
    assert same(torch.frombuffer(written, dtype=eager.dtype).view(eager.shape), eager)

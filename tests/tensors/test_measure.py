import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings, strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from lightning_gradlog.schema import STATS
from lightning_gradlog.tensors import kernel_torch, kernels, moments
from lightning_gradlog.tensors.measure import measure, measure_norms
from tests.reference import assert_statistics, statistics

with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
any_tensor = arrays(
    np.float32, array_shapes(min_dims=0, max_dims=3, max_side=9), elements=st.floats(width=32)
).map(torch.tensor)


@pytest.fixture(params=["numba", "torch", "accelerator", "triton"], autouse=True)
def place(request, monkeypatch):
    """Runs a test with each kernel, and moves a tensor to where that kernel works."""
    if request.param in ("numba", "triton"):
        pytest.importorskip(request.param)
    device = "cpu" if request.param in ("numba", "torch") else request.getfixturevalue("device")
    monkeypatch.setattr(kernels, "WANTED", request.param.replace("accelerator", "torch"))
    if request.param == "triton" and device == "cpu" and "large" in request.fixturenames:
        monkeypatch.setattr(request.getfixturevalue("triton"), "BLOCK", 1 << 17)
    return lambda tensor: tensor if tensor is None else moved(tensor, device)


def moved(tensor, device):
    """With its gaps and its offset, which `to` would close."""
    if tensor.layout is not torch.strided or tensor.is_complex():
        return tensor.to(device)
    whole = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@pytest.fixture
def large():
    """Triton's interpreter takes a millisecond for each block, so these tests give it larger ones."""


@pytest.fixture
def moments_of(place):
    return lambda tensors: measure(list(map(place, tensors))).table


def as_rows(table):
    figures = zip(table[:, moments.COUNT], moments.statistics(table), strict=True)
    return [{"numel": count} | dict(zip(STATS, row, strict=True)) for count, row in figures]


@pytest.fixture
def check(moments_of):
    def check(*tensors):
        for row, tensor in zip(as_rows(moments_of(tensors)), tensors, strict=True):
            assert_statistics(row, tensor)

    return check


def noise(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@with_fixtures
@given(st.lists(any_tensor, min_size=1, max_size=8))
def test_statistics_of_any_floats_equal_numpy(check, tensors):
    check(*tensors)


@with_fixtures
@given(st.lists(any_tensor, min_size=1, max_size=6))
def test_merged_parts_equal_the_whole(moments_of, parts):
    whole = moments.empty(1)
    moments.merge_into(whole, [0] * len(parts), moments_of(parts))
    assert_statistics(as_rows(whole)[0], parts)


@with_fixtures
@given(any_tensor, st.sampled_from([2.0**-10, 3.0, 65536.0]))
def test_dividing_moments_equals_dividing_the_tensor(moments_of, tensor, divisor):
    assert_statistics(as_rows(moments.divided(moments_of([tensor]), divisor))[0], tensor.double() / divisor)


@pytest.mark.parametrize("magnitude", [1e-30, 1e-20, 1, 1e20, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_accuracy_holds_at_any_magnitude(check, dtype, magnitude):
    check((noise(70_001).double() * magnitude).to(dtype))


@pytest.mark.parametrize("magnitude", [1e-7, 1e-5, 300, 1e4])
def test_float16_is_accurate_where_its_squares_are_not(check, magnitude):
    check((noise(5000) * magnitude).half())


def test_accuracy_holds_for_50_million_elements_with_a_mean_of_1000_stds(check, large):
    check(noise(50_000_000).add_(1000))


def test_threads_share_the_work_and_count_nothing_twice(check, large):
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        check(noise(5), noise(26_000_003), noise(300_000).relu())
    finally:
        torch.set_num_threads(threads)


def test_a_constant_has_a_std_of_exactly_zero(moments_of):
    assert as_rows(moments_of([torch.full((1001,), 0.1)]))[0]["std"] == 0


@pytest.mark.filterwarnings("ignore:Sparse")
def test_any_layout_and_dtype_is_measured_by_its_values(check):
    repeated = torch.sparse_coo_tensor([[0, 2, 0]], [[1.0, 2], [3, 4], [-1, 5]], (6, 2))
    check(
        repeated,
        -repeated.coalesce().abs(),
        torch.eye(3).to_sparse_csr(),
        torch.zeros(4).to_sparse(),
        noise(3, 4, dtype=torch.complex64),
        noise(5, dtype=torch.complex64).conj(),
        noise(2, 3, 4, 5).to(memory_format=torch.channels_last),
        noise(400, 500)[::2, 1::2],
        noise(2, 300, 500)[..., 1:],
        noise(1, 9).expand(5, 9),
        noise(9)[2:],
        torch.tensor(-2.5),
        torch.arange(10),
        torch.tensor([True, False, True]),
        noise(9).to(torch.float8_e4m3fn),
    )
    assert not repeated.is_coalesced()


@pytest.mark.filterwarnings("ignore:.*(prototype|quantize|deprecated)")
def test_nested_quantized_and_mkldnn_tensors_are_measured_by_their_values():
    values = torch.arange(-4.0, 8).view(4, 3) / 2
    tensors = [
        torch.nested.nested_tensor([values[:1], values[1:]], layout=torch.jagged),
        torch.nested.nested_tensor([values[:1], values[1:]]),
        torch.quantize_per_tensor(values, 0.5, 3, torch.qint8),
    ]
    if torch.backends.mkldnn.is_available():
        tensors.append(values.to_mkldnn())
    for row in as_rows(measure(tensors).table):
        assert_statistics(row, values)


def test_many_tensors_of_all_sizes_keep_their_own_numbers(check):
    sizes = [
        *range(1, 300, 7),
        kernel_torch.BUFFER_PER_THREAD - 1,
        kernel_torch.BUFFER_PER_THREAD,
        3 * kernel_torch.BUFFER_PER_THREAD + 5,
    ]
    check(*(noise(size).abs().add(1) * (-1) ** size * size for size in sizes))


def test_status_tells_zero_empty_missing_and_nonfinite_apart(moments_of):
    tensors = [torch.ones(2), torch.zeros(2), torch.empty(0), None, torch.tensor([1, torch.inf])]
    assert moments.status(moments_of(tensors)).tolist() == ["ok", "zero", "ok", "no_grad", "nonfinite"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("counts", [[1000], [200_000], [1, 3, 1000, 17, 255, 256, 257]])
def test_the_guards_norm_neither_underflows_nor_overflows(place, dtype, counts):
    sizes = 1e-30, 1e-22, 0, 1, 1e25, np.inf, np.nan
    tensors = [(noise(count).double() * size).to(dtype) for count in counts for size in sizes]
    measurement = measure_norms(list(map(place, tensors)))
    expected = [statistics(tensor)["rms"] for tensor in tensors]
    np.testing.assert_allclose(moments.rms(measurement.table), expected, rtol=1e-4)
    assert (measurement.table[:, moments.NONFINITE] > 0).tolist() == ([False] * 5 + [True] * 2) * len(counts)


@pytest.mark.parametrize("place", ["torch"], indirect=True)
@pytest.mark.parametrize("can_flatten", [True, False])
def test_the_norms_of_many_tiny_tensors_leave_them_as_they_are(monkeypatch, can_flatten):
    if not can_flatten:
        monkeypatch.delattr(torch._utils, "_flatten_dense_tensors")
    tensors = [torch.full((2, 2 * (n % 9)), n / 2, dtype=torch.float64)[:, ::2] for n in range(1, 578)]
    expected = [2 * (n % 9) * (n / 2) ** 2 for n in range(1, 578)]
    for each in (tensors, [tensor.contiguous() for tensor in tensors]):  # The last one is copied alone.
        assert measure_norms(each).squares().tolist() == measure_norms(each).squares().tolist() == expected


@pytest.mark.parametrize("place", ["numba", "torch"], indirect=True)
@pytest.mark.parametrize(
    "changed",
    [
        lambda tensor: 2 * tensor,
        lambda tensor: tensor[:, ::2],
        lambda tensor: tensor[:1].expand(6, 4),
        lambda tensor: tensor[:0],
        lambda tensor: tensor.bfloat16(),
        lambda tensor: tensor.to_sparse(),
        lambda tensor: tensor.clone().requires_grad_() * 3,
        lambda tensor: torch.complex(tensor, tensor),
        lambda tensor: torch._efficientzerotensor(tensor.shape),
    ],
)
def test_norms_are_right_whether_or_not_the_tensors_are_alike(changed):
    first, second = torch.arange(24.0).view(6, 4), torch.ones(2, 4)
    for tensors in [[first, second]] * 2 + [[changed(first), second], [changed(first), changed(second)]] * 2:
        expected = [sum(abs(x) ** 2 for x in each.to_dense().clone().flatten().tolist()) for each in tensors]
        np.testing.assert_allclose(measure_norms(tensors).squares(), expected, rtol=1e-6)

"""Point-cloud substitutes, against plain loops that follow the CUDA kernels.

tests/gpu compares them with the kernels themselves.
"""

from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fallbackguard._substitutes import CPU_SUBSTITUTES, clouds, cluster_sampling, knn, radius

from ...support import needs

CPU = torch.device("cpu")
DTYPES = {torch.float16: np.float16, torch.float32: np.float32, torch.float64: np.float64}


def squared(a, b):
    total = a.dtype.type(0)
    for step in a - b:
        if a.dtype == np.float16:
            total = total + step * step
        else:  # One rounding for the multiply and the add.
            total = a.dtype.type(float(Fraction(float(step)) ** 2 + Fraction(float(total))))
    return total


@st.composite
def batches(draw):
    """Draw clouds, mostly on a lattice of tenths, so that ties and pairs on the edge abound."""
    sizes = draw(st.lists(st.tuples(st.integers(0, 14), st.integers(0, 6)), min_size=1, max_size=4))
    sizes[0] = (sizes[0][0] + 1, sizes[0][1] + 1)
    random, dtype = (
        np.random.RandomState(draw(st.integers(0, 99))),
        draw(st.sampled_from(list(DTYPES))),
    )
    ptrs = [np.cumsum([0] + [size[side] for size in sizes]) for side in (0, 1)]
    marks = draw(st.sampled_from([5, 5, 10**6]))
    x, y = (
        (random.randint(0, marks, (ptr[-1], 3)) / (2 * marks)).astype(DTYPES[dtype]) for ptr in ptrs
    )
    return x, y, ptrs[0], ptrs[1]


def pairs_of(x, y, ptr_x, ptr_y):
    for cloud in range(len(ptr_x) - 1):
        for row in range(ptr_y[cloud], ptr_y[cloud + 1]):
            yield row, [(squared(x[c], y[row]), c) for c in range(ptr_x[cloud], ptr_x[cloud + 1])]


def tensors(arrays):
    return [torch.from_numpy(array) for array in arrays]


@given(
    batches(),
    st.sampled_from([0.1, 0.2, 0.3, 0.5]),
    st.sampled_from([1, 3, 64]),
    st.sampled_from([(1, 5, 4), (1, 5, 9), (1, 6, 3)]),
    st.sampled_from([4, 40, 2**20]),
)
def test_radius_matches_a_plain_loop(batch, r, cap, version, tile):
    kind = batch[0].dtype.type

    def within(d):
        if version >= (1, 6):
            return d < kind(r * r)
        return np.sqrt(d) < kind(r) if version == (1, 5, 9) else np.sqrt(d) <= kind(r)

    expected = [
        [row, c] for row, all_ in pairs_of(*batch) for c in [c for d, c in all_ if within(d)][:cap]
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clouds, "cluster_version", lambda: version)
        patch.setattr(radius, "_PAIRS", tile)
        patch.setattr(radius, "_SMALL_TILE_BYTES", 8 * tile)
        patch.setattr(radius, "_MOST_HITS", tile // 3)
        patch.setattr(radius, "_FEWEST_QUERIES", 2)
        patch.setattr(radius, "_FEWEST_QUERIES_ON_GPU", 2)
        assert radius.radius(CPU, *tensors(batch), r, cap).t().tolist() == expected
        has_half = hasattr(torch, "compile")
        fused = radius._addcmul_is_fused(torch.device("cpu"), torch.float64)
        if {np.float16: has_half, np.float32: True, np.float64: fused}[kind]:
            assert radius.on_gpu(*tensors(batch), r, cap).t().tolist() == expected


@given(batches(), st.integers(1, 5), st.sampled_from([0, 2**16]))
def test_knn_and_nearest_match_plain_loops(batch, k, tree_pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(knn, "_FEWEST_TREE_PAIRS", tree_pairs)
        check_knn_and_nearest(batch, k)


def check_knn_and_nearest(batch, k):
    found = list(pairs_of(*batch))
    expected = [[row, c] for row, all_ in found for _, c in sorted(all_)[:k]]
    x, y, ptr_x, ptr_y = tensors(batch)
    assert knn.knn(CPU, x, y, ptr_x, ptr_y, k).t().tolist() == expected
    assert knn.nearest(CPU, y, x, ptr_y, ptr_x).tolist() == [
        min(all_)[1] if all_ else 0 for _, all_ in found
    ]


@given(batches(), st.sampled_from([0.25, 0.5, 1.0]), st.sampled_from([0, 2**18]))
def test_fps_matches_a_plain_loop(batch, ratio, table):
    x, _, ptr, _ = batch
    expected = []
    for start, end in zip(ptr, ptr[1:]):
        best, pick = {n: np.inf for n in range(start, end)}, start
        for _ in range(int(np.ceil((end - start) * ratio))):
            expected.append(pick)
            best = {n: min(d, squared(x[pick], x[n])) for n, d in best.items()}
            pick = max(best, key=lambda n, best=best: (best[n], -((n - start) % 4), -n))
    x, ptr = tensors([x, ptr])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster_sampling, "_THREADS", 4)
        patch.setattr(cluster_sampling, "_TABLE_PAIRS", table)
        assert (
            cluster_sampling.fps(CPU, x, ptr, torch.tensor(ratio).to(x.dtype), False).tolist()
            == expected
        )


def test_radius_matches_no_point_that_is_not_finite():
    x = torch.tensor([[0.0], [float("nan")], [float("inf")], [0.1], [1e30]])
    assert radius.radius(CPU, x, x, None, None, 0.5, 8).t().tolist() == [
        [0, 0],
        [0, 3],
        [3, 0],
        [3, 3],
        [4, 4],
    ]


@pytest.fixture
def cloud(device):
    batch = torch.tensor([0] * 60 + [1] * 25)
    return torch.rand(85, 3).to(device), batch.to(device)


def test_pyg_lib_ops_do_not_follow_the_installed_torch_cluster(monkeypatch):
    monkeypatch.setattr(clouds, "cluster_version", lambda: (1, 6, 0))  # Its knn stops at 5e4.
    x, y = torch.tensor([[0.0], [float("nan")], [5.0]]), torch.tensor([[1e3], [4.0], [6.5]])
    ptr = torch.tensor([0, 1, 3])
    assert CPU_SUBSTITUTES["pyg::nearest"](CPU, x, y, ptr, ptr).tolist() == [0, 1, 1]
    assert CPU_SUBSTITUTES["torch_cluster::nearest"](CPU, x, y, ptr, ptr).tolist() == [0, 0, 1]
    assert CPU_SUBSTITUTES["pyg::knn"](CPU, y[:1], x[:1], None, None, 1).tolist() == [[0], [0]]
    assert CPU_SUBSTITUTES["torch_cluster::knn"](CPU, y[:1], x[:1], None, None, 1).tolist() == [
        [],
        [],
    ]


@pytest.mark.parametrize("version", [(1, 5, 7), (1, 5, 8), (1, 6, 3)], ids=str)
def test_random_walk_has_a_cpu_substitute_from_torch_cluster_1_5_8(version, monkeypatch):
    monkeypatch.setattr(clouds, "cluster_version", lambda: version)
    ring = (torch.tensor([0, 1, 2]), torch.tensor([1, 0]), torch.tensor([0]))
    walk = CPU_SUBSTITUTES["torch_cluster::random_walk"](CPU, *ring, 3, 1, 1)
    assert walk is NotImplemented if version < (1, 5, 8) else walk[0].tolist() == [[0, 1, 0, 1]]


@needs("scipy")
def test_knn_measures_few_pairs_of_a_large_cloud(monkeypatch):
    x = (torch.rand(3000, 3) * 40).round()
    x[::3] = 0  # Padding.
    monkeypatch.setattr(knn, "_FEWEST_TREE_PAIRS", 10**9)
    expected, measured, measure = knn.knn(CPU, x, x, None, None, 6), [], clouds.squared_distance
    monkeypatch.undo()
    monkeypatch.setattr(clouds, "Product", None)
    monkeypatch.setattr(
        clouds, "squared_distance", lambda a, b: measured.append(a.shape[1]) or measure(a, b)
    )
    assert torch.equal(knn.knn(CPU, x, x, None, None, 6), expected)
    assert 0 < sum(measured) < 30 * len(x)


@pytest.mark.parametrize("scale, shift", [(1, 0), (1e-3, 1000), (1e-20, 0), (100, 0)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_fps_skips_no_point_that_a_pick_brings_nearer(monkeypatch, scale, shift, dtype):
    x, ptr = (torch.rand(600, 3).double() * scale + shift).to(dtype), torch.tensor([0, 200, 600])
    monkeypatch.setattr(cluster_sampling, "_TABLE_PAIRS", 0)
    found, floors = (
        cluster_sampling.fps(CPU, x, ptr, torch.tensor(0.5), False),
        cluster_sampling._floors,
    )
    monkeypatch.setattr(
        cluster_sampling, "_floors", lambda points: [each * np.nan for each in floors(points)]
    )
    assert torch.equal(found, cluster_sampling.fps(CPU, x, ptr, torch.tensor(0.5), False))

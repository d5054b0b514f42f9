"""Extensions' ops against their own CUDA kernels."""

import pytest
import torch

import fallbackguard
from fallbackguard import enabled

from ..support import assert_same, fallen, has_modes, needs
from .rig import needs_rig, refusing, without_ptx

pytestmark = needs_rig
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.float64], ids=str
)


def check(kernels, op, run, tolerance=0, prefer="cpu"):
    def seeded():
        torch.manual_seed(2)
        return [run(), torch.rand(1, device="cuda")]

    healthy = seeded()
    fallbackguard.reset()
    # Under prefer="gpu" a relaunch would come before the GPU substitute that is tested here.
    with refusing(kernels), enabled(prefer=prefer), without_ptx():
        assert_same([seeded(), seeded()], [healthy] * 2, tolerance)
    assert {(r.op, r.route) for r in fallbackguard.report()} == {(op, prefer)}


def cloud(layout, sizes, dtype, dims=3):
    batch = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    pos = torch.rand(len(batch), dims)
    pos = {"random": pos, "lattice": (pos * 6).round() / 10, "far": pos + 100}[layout]
    return pos.to("cuda", dtype), batch.cuda()


each_layout = pytest.mark.parametrize("layout", ["random", "lattice", "far"])
each_batch = pytest.mark.parametrize(
    "sizes", [[700], [40, 0, 0, 1300, 1, 257], [0, 9, 30]], ids=["one", "gaps", "empty first"]
)


@needs("torch_cluster")
@each_dtype
@each_layout
@each_batch
class TestPointClouds:
    @pytest.mark.parametrize("prefer", ["cpu", "gpu"])
    def test_radius(self, layout, sizes, dtype, prefer):
        from torch_cluster import radius, radius_graph

        x, batch = cloud(layout, sizes, dtype)
        y, batch_y = cloud(layout, sizes[::-1], dtype)

        def run():
            found = [
                radius(x, y, r, batch, batch_y, cap) for r, cap in ((0.5, 8), (0.2, 64), (0.3, 500))
            ]
            return found + [radius_graph(x, 0.1, batch), radius(x[:0], y, 0.5)]

        check("radius_kernel", "radius", run, prefer=prefer)

    @pytest.mark.parametrize("cosine", [False, True])
    def test_knn(self, layout, sizes, dtype, cosine):
        from torch_cluster import knn, knn_graph

        x, batch = cloud(layout, sizes, dtype)
        y, batch_y = cloud(layout, sizes[::-1], dtype)
        check(
            "knn_kernel",
            "knn",
            lambda: [knn(x, y, 12, batch, batch_y, cosine), knn_graph(x, 3, batch, cosine=cosine)],
        )

    def test_nearest(self, layout, sizes, dtype):
        from torch_cluster import nearest

        x, batch = cloud(layout, sizes, dtype)
        y, batch_y = cloud(layout, [2 * size for size in sizes], dtype)
        check("nearest_kernel", "nearest", lambda: nearest(x, y, batch, batch_y))

    def test_fps(self, layout, sizes, dtype):
        from torch_cluster import fps

        x, batch = cloud(layout, sizes, dtype)
        check("fps_kernel", "fps", lambda: fps(x, batch, 0.3, random_start=False))
        # An empty cloud's block races with the next one's for the first pick, so close the gaps.
        dense = batch.unique(return_inverse=True)[1]
        check("fps_kernel", "fps", lambda: fps(x, dense, 0.3))

    def test_grid(self, layout, sizes, dtype):
        from torch_cluster import grid_cluster

        x, _ = cloud(layout, sizes, dtype)
        size, whole = x.new_tensor([0.1, 0.2, 0.3]), (x * 100).long()

        def run():
            bounded = grid_cluster(x, size, x.min(0)[0] - 1, x.max(0)[0] + 1)
            return [
                grid_cluster(x, size),
                bounded,
                grid_cluster(whole, whole.new_tensor([3, 7, 9])),
            ]

        check("grid_kernel", "grid", run)


@needs("torch_cluster")
@pytest.mark.parametrize("prefer", ["cpu", "gpu"])
@pytest.mark.parametrize("r", [0.03, 2.0])
def test_radius_on_a_big_cloud(r, prefer):
    from torch_cluster import radius

    x, _ = cloud("random", [30000], torch.float32)
    check(
        "radius_kernel", "radius", lambda: radius(x, x[::2], r, max_num_neighbors=16), prefer=prefer
    )


def graph(nodes=60):
    linked = (torch.rand(nodes, nodes) < 0.08).triu(1)
    linked[0] = linked[:, 0] = False  # A dead end.
    linked = (linked | linked.t()).cuda()
    return (linked, *linked.nonzero().t().contiguous())


@needs("torch_cluster")
def test_random_walk():
    from torch_cluster import random_walk

    linked, row, col = graph()
    start = torch.arange(60, device="cuda")
    check(
        "sampling_kernel",
        "random_walk",
        lambda: random_walk(row, col, start, 7, return_edge_indices=True),
    )
    with refusing("sampling_kernel"), enabled():
        walks = random_walk(row, col, start, 7, p=0.5, q=2)[linked.any(1)]
    assert walks.is_cuda and linked[walks[:, :-1], walks[:, 1:]].all()


@needs("torch_cluster")
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "kernel", ["init_done_kernel", "colorize_kernel", "propose_kernel", "respond_kernel"]
)
def test_graclus_gives_a_maximal_matching(kernel, weighted):
    from torch_cluster import graclus_cluster

    linked, row, col = graph()
    with refusing(kernel), enabled():
        cluster = graclus_cluster(row, col, torch.rand(len(row)).cuda() if weighted else None, 60)
    nodes, sizes = torch.arange(60, device="cuda"), cluster.bincount(minlength=60)[cluster]
    assert fallen() == {"graclus"} and sizes.max() == 2
    assert ((cluster == nodes) | linked[nodes, cluster]).all()
    assert not ((sizes[row] == 1) & (sizes[col] == 1)).any()


def with_gradients(fn, *inputs):
    def run():
        out = fn(*inputs)
        return [out, *torch.autograd.grad(out, inputs, torch.ones_like(out))]

    for tensor in inputs:
        tensor.requires_grad_()
    return run


@needs("torchvision")
@each_dtype
class TestTorchvision:
    def boxes(self, dtype, count=50):
        corners = (torch.rand(count, 2) * 16).round()
        return torch.cat([corners, corners + 3 + (torch.rand(count, 2) * 4).round()], 1).to(
            "cuda", dtype
        )

    def test_nms_with_ties(self, dtype):
        from torchvision.ops import nms

        boxes, scores = self.boxes(dtype, 300), (torch.rand(300) * 20).round().to("cuda", dtype)
        check(
            "nms_kernel",
            "nms",
            lambda: [nms(boxes, scores, t) for t in (0.3, 0.5)] + [nms(boxes[:0], scores[:0], 0.5)],
        )

    @pytest.mark.parametrize("suffix", ["forward", "backward"])
    @pytest.mark.parametrize("name", ["roi_align", "roi_pool"])
    def test_roi(self, dtype, name, suffix):
        import torchvision

        x, boxes = torch.rand(1, 3, 24, 24).to("cuda", dtype), [self.boxes(dtype, 6)]
        run = with_gradients(lambda x: getattr(torchvision.ops, name)(x, boxes, 2), x)
        op = name if suffix == "forward" else name + "_backward"
        check(f"{name}_{suffix}", op, run, 2e-2 if dtype == torch.float16 else 1e-5)

    @pytest.mark.parametrize(
        "kernel, op", [("deformable_im2col", ""), ("deformable_col2im", "_backward")]
    )
    def test_deform_conv2d(self, dtype, kernel, op):
        from torchvision.ops import deform_conv2d

        shapes = [(2, 4, 8, 8), (2, 18, 6, 6), (4, 2, 3, 3), (4,), (2, 9, 6, 6)]
        inputs = [(torch.randint(1, 8, shape) / 8).to("cuda", dtype) for shape in shapes]
        run = with_gradients(lambda x, o, w, b, m: deform_conv2d(x, o, w, b, mask=m), *inputs)
        check(kernel, "deform_conv2d" + op, run, 2e-2 if dtype == torch.float16 else 1e-5)


@needs("torch_scatter")
def test_torch_scatter_is_caught_with_no_list_of_names():
    from torch_scatter import scatter_max, segment_csr

    x, index = torch.rand(40, 3).cuda(), torch.randint(5, (40,)).cuda()
    pointers = torch.tensor([0, 7, 7, 30, 40]).cuda()
    for kernel in ("scatter_kernel", "scatter_arg_kernel"):
        check(kernel, "scatter_max", with_gradients(lambda x: scatter_max(x, index, 0)[0], x))
    run = with_gradients(lambda x: segment_csr(x, pointers), x)
    check("segment_csr", "segment_sum_csr", run, 1e-5)
    if has_modes():  # The C++ backward launches by itself, so its kernel is relaunched.
        healthy = run()
        with refusing("gather_csr"), enabled():
            assert_same(run(), healthy, 1e-5)
    else:
        check("gather_csr", "segment_sum_csr_backward", run, 1e-5)
    out = torch.full((5, 3), 0.9).cuda()
    check("scatter_kernel", "scatter_max", lambda: scatter_max(x.detach(), index, 0, out.clone()))

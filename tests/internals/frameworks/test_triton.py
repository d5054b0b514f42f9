"""Relaunching a Triton kernel, with no GPU. tests/gpu has the real compiler."""

import pytest
import torch

import fallbackguard
from fallbackguard import FallbackError, enabled, guard

from ...support import needs, needs_torch


@needs("triton")
@needs_torch(getattr(torch, "compiler", None), "set_stance")  # An older Triton is declined.
class TestTriton:
    """Triton's own classes, with a launch that needs 100 bytes of shared memory for each stage."""

    @pytest.fixture
    def kernel(self):
        import triton
        from triton.runtime.errors import OutOfResources

        from fallbackguard._frameworks.triton import _guard_runs

        def run(self, limit, grid, warmup, num_stages=3):
            self.tried.append(num_stages)
            if 100 * num_stages > limit:
                raise OutOfResources(100 * num_stages, limit, "shared memory")
            return num_stages

        def product(limit):
            pass

        made = type("Kernel", (triton.JITFunction,), {"run": _guard_runs(run)})(product)
        made.tried = []
        return made

    def test_it_gets_the_most_stages_that_fit_and_the_search_is_made_once(self, kernel):
        with enabled():
            assert [kernel[1,](limit, num_stages=5) for limit in (250, 250, 900)] == [2, 2, 5]
        assert kernel.tried == [5, 4, 3, 2, 5, 2, 5]
        (record,) = fallbackguard.report()
        assert (record.op, record.route, record.calls) == ("product", "relaunch", 2)
        assert record.inputs().endswith("with num_stages=2") and "num_stages=2" in record.cure
        assert record.where.startswith(__file__)

    def test_what_never_fits_is_our_error_and_triton_s(self, kernel):
        from triton.runtime.errors import OutOfResources

        with pytest.raises(FallbackError, match="even with one stage") as caught, enabled():
            kernel[1,](50)
        assert isinstance(caught.value, OutOfResources) and caught.value.limit == 50
        assert [(f.op, f.calls) for f in fallbackguard.report().failures] == [("product", 1)]

    def test_an_autotuner_and_an_unguarded_program_see_the_failure(self, kernel):
        def _bench():
            kernel[1,](250)

        for launch, around in ((_bench, enabled()), (lambda: kernel[1,](250), torch.no_grad())):
            with around, pytest.raises(Exception, match="out of resource") as caught:
                launch()
            assert not isinstance(caught.value, FallbackError)

    def test_strict_exclude_and_the_decisions_file(self, kernel, tmp_path):
        path = tmp_path / "board.json"
        with pytest.raises(FallbackError, match=r"force=\['product'\]"), enabled(strict=True):
            kernel[1,](250)
        with pytest.raises(Exception, match="^out of resource"), enabled(exclude=["product"]):
            kernel[1,](250)
        for strict in (False, True):
            with enabled(decisions=path, strict=strict):
                assert kernel[1,](250) == 2
        assert '"triton::product"' in path.read_text() and "torch" not in path.read_text()

    def test_the_user_s_substitute_comes_first_and_a_rerun_launches_nothing(self, kernel, device):
        x = torch.ones(1).to(device)
        assert guard(lambda x: kernel[1,](250), gpu=lambda x: 7)(x) == 7
        with pytest.raises(FallbackError, match="no CPU path.*product"):
            guard(lambda x: kernel[1,](900), force=True)(x)
        assert kernel.tried == [3]

"""What leads a reader from the report to the cure: the layer, the cure itself, and few lines."""

import gc
import re
import weakref

import pytest
import torch
from torch import nn

import fallbackguard
from fallbackguard import enabled, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, Lambda, image, needs, python, resize, write


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        blocks = [nn.Sequential(Lambda(abs), Lambda(torch.neg)) for _ in range(12)]
        self.backbone = nn.Sequential(*blocks)
        self.heads = nn.ModuleDict({"mask": nn.ModuleList([Lambda(torch.neg)])})

    def forward(self, x):
        return -self.heads["mask"][0](self.backbone(x))


def layers():
    return [site.layer for record in fallbackguard.report() for site in record.sites]


@pytest.mark.parametrize("how", ["scope", "guard"])
def test_each_layer_is_named_as_named_modules_names_it(device, log, how):
    model, x = Net(), image(device)
    if how == "guard":
        guard(model, force=["neg"])(x)
    else:
        with enabled(force=["neg"]):
            model(x)
    assert layers() == [f"backbone.{n}.1" for n in range(12)] + ["heads.mask.0", ""]
    assert set(layers()) <= set(dict(model.named_modules()))
    assert fallbackguard.report()[0].layer == "backbone.0.1"
    assert " in backbone.0.1 " in log[0]["message"]
    text = str(fallbackguard.report())
    assert "in backbone.0.1, backbone.1.1, backbone.2.1 and 10 more layers" in text


def test_a_module_that_is_registered_nowhere_counts_for_the_layer_round_it(device):
    with enabled(force=["neg"]):
        nn.Sequential(Lambda(abs), Lambda(lambda x: Lambda(torch.neg)(x)))(image(device))
    assert layers() == ["1"]


def test_a_layer_s_name_follows_an_edit_of_the_model(device):
    layer, model = Lambda(torch.neg), nn.Sequential()
    model.add_module("old", layer)
    with enabled(force=["neg"]):
        model(image(device))
        model.old = Lambda(abs)
        model.add_module("new", layer)
        model(image(device))
    assert layers() == ["old", "new"]


def test_naming_keeps_no_model_alive_and_confuses_none_with_a_later_one(device):
    with enabled(force=["neg"]):
        for number in range(20):
            model = nn.Sequential()
            model.add_module(f"layer{number}", Lambda(torch.neg))
            model(image(device))
            reference = weakref.ref(model)
            del model
    gc.collect()
    assert layers() == [f"layer{number}" for number in range(20)] and reference() is None


def test_an_op_has_one_row_whatever_its_lines_sizes_and_dtypes(device):
    with refuse("cumsum", "cumprod"), enabled():
        for line in range(10):
            code = compile("\n" * line + "x.cumsum(0), x.cumprod(0)", "app.py", "exec")
            for x in (image(device, 2), image(device, 3), image(device, 3).double()):
                exec(code, {"x": x, "__name__": "app"})
    text = str(fallbackguard.report())
    assert re.findall(r"^cumsum +cpu +(\d+)", text, re.MULTILINE) == ["30"]
    assert text.count("at app.py") == 6 and text.count("and at 7 more lines") == 2
    assert text.count("Permanent cure for ") == 1 and len(text.splitlines()) <= 20
    assert sum(len(record.sites) for record in fallbackguard.report()) == 60


def failing_with(text):
    def fail(x):
        raise RuntimeError(text)

    return fail


@pytest.mark.parametrize(
    "text, words",
    [
        (REFUSED, "fewer threads a block"),
        ("CUDA out of memory. Tried to allocate 2 MiB", "free some GPU memory"),
        ("CUDA error: invalid configuration argument", "smaller input"),
        ("CUDA error: no kernel image is available for execution on the device", "+PTX"),
    ],
)
def test_the_cure_suits_the_failure(device, text, words):
    also = ["oom", "no_kernel", "launch_config"]
    guard(failing_with(text), cpu=abs, also=also)(image(device))
    (record,) = fallbackguard.report()
    assert words in record.cure and "Permanent cure for fail:" in str(fallbackguard.report())


def test_the_cure_names_the_package_and_a_forced_op_has_none(device):
    with refuse(RESIZE), enabled(force=["neg"]):
        -resize(image(device))
    cures = {record.op: record.cure for record in fallbackguard.report()}
    assert "rebuild torch with TORCH_CUDA_ARCH_LIST" in cures[RESIZE] and cures["neg"] == ""


@needs("torch_cluster")
def test_the_cure_suits_the_version_of_torch_cluster(device):
    import torch_cluster

    x = torch.rand(9, 3).to(device)
    with refuse("radius"), enabled():
        torch_cluster.radius(x, x, 0.5)
    is_old = torch_cluster.__version__.startswith("1.5.")
    assert fallbackguard.report()[0].cure.startswith("upgrade" if is_old else "give")


def test_the_log_s_prefix_is_the_user_s_line_and_its_name_still_filters(tmp_path):
    source = """\
        import torch, fallbackguard, loguru
        loguru.logger.add(lambda message: print(message.record["name"]), filter="fallbackguard")
        fallbackguard.guard(abs, cpu=abs, force=True)(1)
        loguru.logger.disable("fallbackguard")
        fallbackguard.guard(len, cpu=len, force=True)("")
    """
    done = python(write(tmp_path / "app.py", source))
    assert "| fallbackguard:app.py:3 - abs runs on the CPU" in done.stderr
    assert done.stdout == "fallbackguard\n"

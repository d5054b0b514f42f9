import json
import sys

import pytest
import torch

import fallbackguard
from fallbackguard import enabled, guard
from fallbackguard.testing import refuse

from ..support import REFUSED, RESIZE, image, output_of, python, resize


def test_the_warning_and_the_record_say_what_where_and_why(device, log):
    x = image(device)
    with refuse("cumsum"), enabled():
        line = sys._getframe().f_lineno + 1
        x.cumsum(0), x.cumsum(1)
    (entry,), (record,) = log, fallbackguard.report()
    assert entry["level"].name == "WARNING"
    for part in ("cumsum", "float32", "2x3x4x5", f"{__file__}:{line}", REFUSED):
        assert part in entry["message"]
    event = entry["extra"]["fallbackguard"]
    assert (event["event"], event["op"], event["shapes"]) == ("fallback", "cumsum", [[2, 3, 4, 5]])
    assert (record.route, record.reason, record.calls) == ("cpu", "launch_resources", 2)
    assert record.bytes_moved == 4 * 120 * 4
    assert record.transfer_seconds > 0 and record.compute_seconds > 0 and 0 < record.share < 1
    with pytest.raises(AttributeError):
        record.calls = 0


def test_the_table_fits_and_converts_to_plain_data(device):
    fn = guard(resize, name="long_" * 30, force=True)
    with enabled(force=[RESIZE, "raduis"], exclude=["neg"]):
        fn(-image(device))
        resize(image(device))
    report = fallbackguard.report()
    assert max(map(len, str(report).splitlines())) <= 80
    assert report.unmatched == ("raduis",) and "'raduis' was forced or excluded" in str(report)
    assert 'prefer="gpu"' in str(report)
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    assert [r.seconds for r in report] == sorted((r.seconds for r in report), reverse=True)


def test_an_empty_report_says_so():
    assert not fallbackguard.report() and "no op fell back" in str(fallbackguard.report())


def test_a_name_stays_text(device, log):
    guard(torch.neg, name="<red>{x}\n\x1b[2J", force=True)(image(device))
    for text in (log[0]["message"], str(fallbackguard.report())):
        assert "<red>{x}\\n\\x1b[2J" in text


def test_the_log_needs_no_set_up_and_leaves_the_sinks_alone():
    done = python(
        "-c",
        """
import torch, fallbackguard
from loguru import logger
sinks = dict(logger._core.handlers)
with fallbackguard.enabled(force=["neg"]):
    -torch.ones(2).to(fallbackguard.testing.device())
assert logger._core.handlers == sinks
""",
    )
    assert done.returncode == 0 and done.stderr.count("neg runs on the CPU") == 1


def test_importing_loads_neither_torch_nor_loguru():
    source = (
        "import sys, fallbackguard; print(sorted({'torch', 'loguru', 'wrapt'} & set(sys.modules)))"
    )
    assert output_of("-c", source).strip() == "[]"

"""What the report and the decisions file import."""

from ...support import output_of


def test_decisions_and_reports_need_no_torch():
    modules = "fallbackguard._report.store, fallbackguard._report.ledger"
    assert output_of("-c", f"import sys, {modules}; print('torch' in sys.modules)") == "False\n"

"""The proxy of autograd's engine."""

from ...support import output_of


def test_a_pass_is_guarded_once_under_somebody_else_s_proxy_of_the_engine():
    source = """
import torch, fallbackguard
from fallbackguard._compat.autograd import EngineProxy
from fallbackguard._core.state import state
with fallbackguard.enabled():
    home = torch.autograd.Variable
    home._execution_engine = EngineProxy(home._execution_engine)
with fallbackguard.enabled():
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda gradient: print(len(state.passes)))
    (x * 2).backward()
"""
    assert output_of("-c", source) == "1\n"

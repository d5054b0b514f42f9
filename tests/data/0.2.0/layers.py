"""A user's callable with a backward pass of its own. decisions.json names both."""

import torch

errors = []  # The next backward passes raise these, as an extension's kernel would.


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        if errors:
            raise errors.pop()
        return gradient * 2


def double(x):
    return Double.apply(x)

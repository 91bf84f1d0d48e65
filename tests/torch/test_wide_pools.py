"""In training, a wide max pool runs along each axis in turn."""

import torch

import convplan.torch


def test_ties_go_where_pytorch_sends_them():
    torch.compiler.reset()
    model = torch.nn.Sequential(
        torch.nn.Conv2d(1, 1, 1, bias=False), torch.nn.MaxPool2d((11, 9), (2, 1), 3, ceil_mode=True)
    )
    torch.nn.init.ones_(model[0].weight)
    fast, x = torch.compile(model, backend="convplan"), torch.randint(3, (2, 1, 20, 17)).float().requires_grad_()
    ours, theirs = (torch.autograd.grad(each(x).sum(), x) for each in (fast, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert convplan.torch.explain(fast, x).count("bwd of max pool") == 2

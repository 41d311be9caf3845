"""Calls of plugins/features.cpp on storage that is not there. The release guard makes them of old binaries too."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from tests.sdk.libraries import randn


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk(tensor):
    tensor.untyped_storage().resize_(tensor.untyped_storage().nbytes() - 1)
    return tensor


def refused(name):
    return pytest.raises(RuntimeError, match=rf"`{name}` needs \d+ bytes of storage, but has \d+")


def every_layout(ops):
    for make in (
        lambda: randn(2, 3),
        lambda: randn(3, 2).T,
        lambda: randn(4, 6)[2:, 1::2],
        lambda: randn().expand(2, 3),
    ):
        for spoil in (freed, shrunk):
            for op in (ops.cube, ops.own_strides):
                with refused("x"):
                    op(spoil(make()))


def every_slot(ops):
    for name, call in [
        ("bias", lambda bad: ops.linear(randn(2, 3), randn(3, 3), bad)),
        ("xs", lambda bad: ops.products([randn(3), bad])),
        ("weights", lambda bad: ops.products([randn(3)], [bad])),
        ("factor", lambda bad: ops.host_scale(randn(3), freed(randn()))),
        ("x", ops.cube_),
        ("xs", lambda bad: ops.double_all_([bad], None, randn(3, grad=True))),
        ("z", lambda bad: ops.double_all_([randn(3)], None, bad)),
    ]:
        with refused(name):
            call(freed(randn(3)))


def every_route(ops):
    def call(x):
        return ops.linear(x, weight)

    weight = torch.randn(3, 3)
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    public = getattr(torch.ops, ops.name).linear
    routes = [call, lambda x: public(x, weight), torch.autocast("cpu")(call), torch.vmap(call), compiled]
    for route in (*routes, make_fx(call)(torch.randn(2, 3))):
        for mode in (torch.enable_grad, torch.inference_mode):
            with mode():
                weight.untyped_storage().resize_(weight.nbytes)
                route(torch.randn(2, 3))
                freed(weight)
                with refused("weight"):
                    route(torch.randn(2, 3))


def freed_before_the_backward(ops):
    x = randn(3, grad=True)
    values, out = x.detach().clone(), ops.cube(x).sum()
    freed(x)
    with refused("x"):
        out.backward(retain_graph=True)
    x.untyped_storage().resize_(x.nbytes)
    x.data.copy_(values)
    out.backward()
    assert_close(x.grad, 3 * values**2)


def what_a_tensor_does_not_reach_may_be_missing(ops):
    x = shrunk(randn(4)[:3])
    assert_close(ops.cube(x), x**3)
    assert ops.cube(freed(randn(4)[2:2])).shape == (0,)
    assert ops.cube(torch._efficientzerotensor(3)).tolist() == [0, 0, 0]


CHECKS = [every_layout, every_slot, every_route, freed_before_the_backward, what_a_tensor_does_not_reach_may_be_missing]

"""What each of two gloo processes runs for test_distributed.py: `python -m tests.nn.ranks RANK FOLDER`.

A rank asserts nothing, since the other would wait for it for ever. It saves what it computed, by scenario.
"""

import copy
import datetime
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedops
from tests.contract.case import floats
from tests.contract.checks import upstream, with_seeds
from tests.nn.checks import HEADS, HIDDEN, WIDTH, randomized, results
from tests.op_calls import RecordCalls
from tests.ops.gated_feedforward.cases import CASE as GATED

RANKS = 2
# The axis of each sharded argument, and each rank's share of it. They need not be equal.
SHARDED_AXES = {"linear1_weight": 1, "linear1_bias": 0, "linear2_weight": 0}
SHARDED_AXES |= {"gate_weight": 1, "up_weight": 1, "gate_bias": 0, "up_bias": 0, "down_weight": 0}
SHARES = [HIDDEN // 2 + 3, HIDDEN // 2 - 3]
FORMS = {
    "post": {"activation": "gelu"},
    "pre": {"pre_layer_norm": True, "activation": "silu"},
    "bare": {"layer_norm": False, "add_residual": False},
    "downscaled": {"training": False, "mode": "downscale_in_infer", "dropout1_rate": 0.2, "dropout2_rate": 0.3},
}
DROPOUT_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


class EveryLayer(nn.Module):
    def __init__(self):
        super().__init__()
        options = {"dim_feedforward": HIDDEN, "dropout": 0.0, "batch_first": True}
        self.gru = fusedops.nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.attention = fusedops.nn.GateAttention(WIDTH, WIDTH, WIDTH, 4, HEADS)
        self.feedforward = fusedops.nn.FeedForward(WIDTH, HIDDEN, 0.0)
        self.encoder = fusedops.nn.TransformerEncoderLayer(WIDTH, HEADS, **options)
        self.decoder = fusedops.nn.TransformerDecoderLayer(WIDTH, HEADS, **options)
        self.stock = nn.TransformerEncoderLayer(WIDTH, HEADS, **options)

    def forward(self, x):
        x = self.gru(x)[0]
        x = self.feedforward(x + self.attention(x, x))
        return self.stock(self.decoder(x, self.encoder(x)))


def model_and_batch():
    torch.manual_seed(0)
    return randomized(EveryLayer()), torch.randn(2 * RANKS, 5, WIDTH, dtype=torch.float64)


def train(model, batch, whole=lambda tensor: tensor):
    """The gradients of a second step, which show that the first was right too, and its operator calls."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        with RecordCalls() as record:
            model(batch).sin().mean().backward()
        optimizer.step()
    calls = {name: record.count(name) for name in ("feedforward", "gate_attention", "gru")}
    return {"gradients": [whole(parameter.grad) for parameter in model.parameters()], "calls": calls}


def under_ddp(rank):
    model, batch = model_and_batch()
    fusedops.patch(model)
    return train(nn.parallel.DistributedDataParallel(model), batch.chunk(RANKS)[rank])


def under_fsdp(rank, steps):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    model, batch = model_and_batch()
    skipped = {}
    for step in steps:
        if step == "shard":
            for module in (*model.children(), model):
                fully_shard(module, mesh=mesh)
        elif step == "patch":
            skipped = fusedops.patch(model).skipped
        else:
            fusedops.unpatch(model)
    return train(model, batch.chunk(RANKS)[rank], lambda tensor: tensor.full_tensor()) | {"skipped": skipped}


def feedforward_tensors(rank=None, dtype=torch.float64):
    """The whole operator's tensors, or one rank's."""
    torch.manual_seed(0)
    shapes = {"x": (3, 7, WIDTH), "linear1_weight": (WIDTH, HIDDEN), "linear2_weight": (HIDDEN, WIDTH)}
    shapes |= {"linear1_bias": (HIDDEN,), "linear2_bias": (WIDTH,)}
    shapes |= dict.fromkeys(("ln1_scale", "ln1_bias", "ln2_scale", "ln2_bias"), (WIDTH,))
    tensors = {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}
    return {name: share(name, tensor, rank).clone().requires_grad_() for name, tensor in tensors.items()}


def gated_results(rank=None, **options):
    arguments = floats(GATED.arguments(width=WIDTH, hidden=HIDDEN))
    tensors = {name: share(name, tensor.detach(), rank).requires_grad_() for name, tensor in arguments.items()}
    return feedforward_results(tensors, fusedops.fused_gated_feedforward, **options)


def share(name, tensor, rank):
    return tensor if rank is None or name not in SHARDED_AXES else tensor.split(SHARES, SHARDED_AXES[name])[rank]


def feedforward(**arguments):
    return fusedops.fused_feedforward(**{"dropout1_rate": 0.0, "dropout2_rate": 0.0, **arguments})


def feedforward_results(tensors, function=feedforward, second_order=False, **options):
    out = function(**tensors, **options)
    if second_order:
        (out,) = torch.autograd.grad(out, tensors["x"], upstream(out), create_graph=True)
    gradients = torch.autograd.grad(out, list(tensors.values()), upstream(out), materialize_grads=True)
    return {"out": out.detach(), **dict(zip(tensors, gradients, strict=True))}


class RecordOrder(TorchDispatchMode):
    """The collectives and the forward and backward kernels, in the order of their calls."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace or "fusedops" in op.namespace:
            self.names.append(op._opname)
        return op(*args, **(kwargs or {}))


def sharded(rank, dtype=torch.float64, **options):
    return feedforward_results(feedforward_tensors(rank, dtype), process_group=dist.group.WORLD, **options)


def calls_with_dropout(rank):
    with RecordOrder() as record:
        sharded(rank, pre_layer_norm=True, dropout1_rate=0.1, dropout2_rate=0.1)
    return record.names


def masks(rank, seed, dtype):
    """Each rank's hidden layer is all ones and goes to its own half of the output, where both masks then show."""
    identity = torch.eye(2 * WIDTH, dtype=dtype).chunk(RANKS)[rank]
    x, ones = torch.zeros(200, 2 * WIDTH, dtype=dtype), torch.ones(WIDTH, dtype=dtype)
    bias = torch.ones(2 * WIDTH, dtype=dtype)
    torch.manual_seed(seed)
    options = {"dropout1_rate": 0.5, "dropout2_rate": 0.5, "mode": "downscale_in_infer", "layer_norm": False}
    return fusedops.fused_feedforward(x, identity.T, identity, ones, bias, process_group=dist.group.WORLD, **options)


def with_dropout(rank, wrap=lambda function: function):
    def seeded(**arguments):
        torch.manual_seed(rank)
        return wrap(feedforward)(**arguments)

    return sharded(rank, function=seeded, dropout1_rate=0.3, dropout2_rate=0.3)


def in_a_group_of_one(rank):
    groups = [dist.new_group([each]) for each in range(RANKS)]
    result = feedforward_results(feedforward_tensors(), process_group=groups[rank])
    try:
        feedforward(**feedforward_tensors(), process_group=groups[1 - rank])
    except TypeError as error:
        return result, str(error)
    return result, "no error"


def layer_results(name, group=None, hooked=False, dropout=0.0):
    """The result, and the gradients of the input and of the first weight. A hook makes the layer call its children."""
    torch.manual_seed(0)
    x = torch.randn(3, 7, WIDTH, dtype=torch.float64, requires_grad=True)
    layer = getattr(fusedops.nn, name)(WIDTH, HIDDEN + 1, dropout, bias=True, dtype=x.dtype, process_group=group)
    layer = copy.deepcopy(layer)
    nn.init.constant_((layer.linear2 if name == "FeedForward" else layer.down_proj).bias, 0.5)
    if hooked:
        layer.dropout.register_forward_hook(lambda *_: None)
    if dropout:
        torch.manual_seed(group.rank())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*`dropout` has hooks")
        (out,), (grad_x,), gradients = results(layer, x)
    return out.detach(), grad_x, gradients[0]


LAYERS = ("FeedForward", "GatedFeedForward")
autocast_feedforward = torch.autocast("cpu", torch.bfloat16)(feedforward)
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")
SCENARIOS = {
    "ddp": under_ddp,
    **{
        steps: partial(under_fsdp, steps=steps.split())
        for steps in ("patch shard", "shard patch", "patch shard unpatch")
    },
    **{name: partial(sharded, **options) for name, options in FORMS.items()},
    "second order": partial(sharded, second_order=True, **FORMS["post"]),
    "autocast": partial(sharded, dtype=torch.float32, function=autocast_feedforward, **FORMS["post"]),
    "calls": calls_with_dropout,
    **{("same seed", dtype): partial(masks, seed=0, dtype=dtype) for dtype in DROPOUT_DTYPES},
    **{("own seed", dtype): lambda rank, dtype=dtype: masks(rank, rank, dtype) for dtype in DROPOUT_DTYPES},
    "dropout": with_dropout,
    "checkpointed": partial(with_dropout, wrap=lambda function: partial(checkpoint, function, use_reentrant=False)),
    "seeds": with_seeds()(with_dropout),
    "compiled": partial(with_dropout, wrap=compiled),
    "compiled pre": lambda rank: sharded(rank, function=compiled(feedforward), **FORMS["pre"]),
    "gated": lambda rank: gated_results(rank, process_group=dist.group.WORLD),
    **{
        (name, hooked, dropout): lambda rank, a=name, b=(hooked, dropout): layer_results(a, dist.group.WORLD, *b)
        for name in LAYERS
        for hooked in (False, True)
        for dropout in (0.0, 0.3)
    },
    "subgroup": in_a_group_of_one,
}

if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    warnings.filterwarnings("error", "fusedops.* runs unfused")
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=datetime.timedelta(minutes=10))
    torch.save({name: scenario(rank) for name, scenario in SCENARIOS.items()}, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()

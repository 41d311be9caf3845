"""Which code a patched module or a layer runs on devices that this machine need not have."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import PackedSequence
from torch.utils._device import DeviceContext
from torch.utils._pytree import tree_leaves, tree_map_only

import fusedops
from fusedops.policy import devices, limits
from tests.op_calls import RecordCalls
from tests.patching import folding

WIDTH = 8
WIDEST = limits.WIDEST_PATCHED_RECURRENCE
BLOCKS = {
    "gru": lambda: nn.GRU(WIDTH, WIDTH),
    "lstm": lambda: nn.LSTM(WIDTH, WIDTH),
    "rnn": lambda: nn.RNN(WIDTH, WIDTH),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 16),
    "decoder": lambda: nn.TransformerDecoderLayer(WIDTH, 2, 16),
    "attention": lambda: folding.Attention(WIDTH, WIDTH, WIDTH, 4, 2),
}
RECURRENCES = {torch.gru, torch.lstm, torch.rnn_tanh}
LAYERS = {
    "gru": lambda: fusedops.nn.GRU(WIDTH, WIDEST + 1),
    "encoder": lambda: fusedops.nn.TransformerEncoderLayer(WIDTH, 2, 16),
    "feedforward": lambda: fusedops.nn.FeedForward(WIDTH, 16),
    "attention": lambda: fusedops.nn.GateAttention(WIDTH, WIDTH, WIDTH, 4, 2),
}


class WithoutDriver(DeviceContext):
    """Even on fake tensors, autograd's records and a few functions need the device's driver.

    As a device's mode, it lies below that of `patch`, and stops no block from being fused.
    """

    def __init__(self):
        super().__init__("cpu")
        self.functions = []

    def __enter__(self):
        super().__enter__()
        return self

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.functions.append(function)
        if function in RECURRENCES:
            x, states = args[0], tree_leaves(args[1])
            return x.new_empty(*x.shape[:2], states[0].shape[2]), *map(torch.empty_like, states)
        if function is F.multi_head_attention_forward:
            return torch.empty_like(args[0]), None
        if function is torch._C._set_grad_enabled:
            return function(*args)
        with torch.no_grad():
            return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def autocast(dtype):
    """`torch.autocast` turns itself off where there is no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_enabled("cuda", True)
    torch.set_autocast_dtype("cuda", dtype)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


class OnFakeDevice:
    def __init__(self, module, device="cuda", dtype=torch.float32):
        self.module, self.device, self.dtype, self.mode = module.eval(), device, dtype, FakeTensorMode()
        for child in module.modules():
            for name, parameter in list(child.named_parameters(recurse=False)):
                setattr(child, name, nn.Parameter(self.empty(*parameter.shape)))
        self.report = fusedops.patch(module)

    def empty(self, *shape, dtype=None):
        with self.mode:
            return torch.empty(shape, device=self.device, dtype=dtype or self.dtype)

    def call(self, *inputs, training=False, **options):
        """Returns the outputs, and sets `is_fused`."""
        count = 2 if hasattr(self.module, "linear_q") or hasattr(self.module, "multihead_attn") else 1
        inputs = inputs or [self.empty(5, 3, WIDTH)] * count
        with self.mode, torch.set_grad_enabled(training), WithoutDriver() as seen, RecordCalls() as record:
            out = self.module(*inputs, **options)
        self.is_fused = bool(record.calls)
        if isinstance(self.module, nn.RNNBase):
            assert self.is_fused == RECURRENCES.isdisjoint(seen.functions)  # so the formula never runs
        return out

    def fuses(self, **options):
        self.call(**options)
        return self.is_fused


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    """An NVIDIA A100, until the test calls this with another compute capability."""

    def choose(*capability):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)

    monkeypatch.setattr(torch.version, "hip", None)
    choose(8, 0)
    return choose


def assert_left_alone(block, reason, **options):
    with pytest.warns(UserWarning, match=f"runs unfused, because {reason}"):
        assert not block.fuses(**options)
    (skipped,) = fusedops.patch(block.module).skipped.values()
    assert reason in skipped


@pytest.mark.parametrize("name", BLOCKS)
@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (12, 0)])
def test_a_recent_gpu_fuses(name, capability, gpu):
    gpu(*capability)
    block = OnFakeDevice(BLOCKS[name]())
    assert block.report.fused and block.fuses()


@pytest.mark.parametrize("name", BLOCKS)
def test_a_t4_keeps_the_original_code(name, gpu):
    gpu(7, 5)
    block = OnFakeDevice(BLOCKS[name]())
    assert not block.report.fused
    assert_left_alone(block, "the GPU's compute capability, 7.5, is below 8.0")


@pytest.mark.parametrize("build", [*BLOCKS.values(), *LAYERS.values()])
@pytest.mark.parametrize("device", ["ROCm", "mps", "xpu"])
def test_other_accelerators_keep_the_original_code(build, device, monkeypatch):
    if device == "ROCm":
        monkeypatch.setattr(torch.version, "hip", "7.0")
    block = OnFakeDevice(build(), "cuda" if device == "ROCm" else device)
    assert not block.report.fused
    assert_left_alone(block, f"there are no kernels for {device}")


@pytest.mark.parametrize("name", LAYERS)
def test_our_layers_fuse_wherever_the_kernels_run(name, gpu, monkeypatch):
    monkeypatch.setattr("fusedops.build.backends.OLDEST_GPU", 7.5)
    gpu(7, 5)
    assert OnFakeDevice(LAYERS[name]()).fuses(training=True)
    gpu(7, 0)
    assert_left_alone(OnFakeDevice(LAYERS[name]()), "the GPU's compute capability, 7.0, is below 7.5")


@pytest.mark.parametrize("build", [BLOCKS["encoder"], LAYERS["feedforward"], lambda: nn.GRU(WIDTH, 4, 2, dropout=0.1)])
def test_dropout_is_torchs_where_reentrant_checkpointing_may_repeat_it(build):
    block = OnFakeDevice(build())
    block.module.train()
    assert_left_alone(block, "on a GPU, torch draws the dropout masks", training=False)


def test_attention_in_a_half_type_needs_a_later_gpu(gpu, monkeypatch):
    monkeypatch.setattr("fusedops.build.backends.OLDEST_GPU", 7.5)
    gpu(7, 5)
    assert_left_alone(OnFakeDevice(LAYERS["attention"](), dtype=torch.float16), "the GPU's compute capability, 7.5")


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
def test_wide_recurrences_are_left_to_cudnn(layer):
    assert OnFakeDevice(layer(WIDTH, WIDEST)).fuses()
    assert OnFakeDevice(layer(WIDTH, WIDEST + 1), "cpu").fuses()
    wide = OnFakeDevice(layer(WIDTH, WIDEST + 1))
    assert not wide.report.fused
    assert_left_alone(wide, "cuDNN is likely to be faster")


def test_attention_is_left_alone_only_in_float32_training():
    block = OnFakeDevice(BLOCKS["attention"]())
    assert_left_alone(block, "torch is likely to be faster at training in float32", training=True)
    assert block.fuses(training=False)
    with autocast(torch.bfloat16):
        assert block.fuses(training=True)
    block.call(*[block.empty(5, WIDTH, dtype=torch.bfloat16)] * 2, training=True)
    assert block.is_fused
    block.module.requires_grad_(False)
    assert block.fuses(training=True)
    assert OnFakeDevice(BLOCKS["attention"](), dtype=torch.bfloat16).fuses(training=True)
    assert OnFakeDevice(BLOCKS["attention"](), "cpu").fuses(training=True)


@pytest.mark.parametrize(
    ("flag", "on", "off"),
    [
        ("use_deepspeed_evo_attention", True, False),
        ("use_cuequivariance_attention", True, False),
        ("use_cueq_triangle_kernels", True, False),
        ("use_triton_triangle_kernels", True, False),
        ("use_flash", True, False),
        ("triangle_attention", "cuequivariance", "torch"),
        ("triangle_attention", "deepspeed", "torch"),
        ("triangle_attention", "triattention", "torch"),
    ],
)
def test_a_call_gets_the_vendors_kernel_that_it_asks_for(flag, on, off):
    block = OnFakeDevice(BLOCKS["attention"](), dtype=torch.bfloat16)
    assert_left_alone(block, f"`{flag}` asks for another library's kernel", **{flag: on})
    assert block.fuses(**{flag: off})
    assert OnFakeDevice(BLOCKS["attention"](), "cpu").fuses(**{flag: on})


def test_the_report_finds_nvcc_missing_without_a_build(monkeypatch, tmp_path):
    monkeypatch.setattr("fusedops.build.cuda._candidate_homes", list)
    monkeypatch.setattr("fusedops.ops._sources.PREBUILT", tmp_path)
    assert "cannot be built: nvcc" in devices._missing_compiler.__wrapped__("gru", "cuda")


def output_dtypes(block, dtype, with_hx=False, packed=False):
    x, hx = block.empty(5, 3, WIDTH, dtype=dtype), block.empty(2, 3, WIDTH) if with_hx else None
    if with_hx and block.module.mode == "LSTM":
        hx = hx, hx
    if packed:
        x = PackedSequence(block.empty(15, WIDTH, dtype=dtype), block.mode.from_tensor(torch.full([5], 3)))
    out = block.call(x, hx)
    assert block.is_fused
    return set(tree_map_only(torch.Tensor, lambda x: x.dtype, tree_leaves(out))) - {None, torch.int64}


GRUS = [nn.GRU, fusedops.nn.GRU, lambda *sizes: fusedops.nn.GRU(*sizes, reset_after=False)]


@pytest.mark.parametrize("build", [*GRUS, nn.LSTM, nn.RNN], ids=["patched", "built", "reset before", "lstm", "rnn"])
@pytest.mark.parametrize("lower", [torch.float16, torch.bfloat16], ids=str)
def test_a_recurrence_returns_float16_under_any_autocast_as_cudnns_does(build, lower, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91900)
    block = OnFakeDevice(build(WIDTH, WIDTH, 2))
    with autocast(lower):
        for dtype in (torch.float32, lower):
            # torch's own `forward` reads a batch size, which a fake tensor lacks.
            for options in (
                {},
                {"with_hx": True},
                {"with_hx": True, "packed": "fusedops" in type(block.module).__module__},
            ):
                assert output_dtypes(block, dtype, **options) == {torch.float16}
        assert output_dtypes(OnFakeDevice(build(WIDTH, WIDTH, 2), dtype=torch.float64), None) == {torch.float64}
        assert torch.is_autocast_enabled("cuda")
    assert output_dtypes(block, torch.float32) == {torch.float32}


def test_a_gru_returns_autocasts_dtype_where_torch_would_not_use_cudnn(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91000)
    block = OnFakeDevice(nn.GRU(WIDTH, WIDTH, 2))
    with autocast(torch.bfloat16):
        assert output_dtypes(block, torch.bfloat16) == {torch.bfloat16}
        with torch.backends.cudnn.flags(enabled=False):
            assert output_dtypes(block, torch.float32) == {torch.bfloat16}

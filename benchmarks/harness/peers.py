"""The contenders of a problem, and the peers that are derived from its eager code."""

import io
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from benchmarks.harness.workload import EAGER, FUSED, Problem

COMPILED = "compiled"
ONNX_RUNTIME = "ort"


def _compiled(problem: Problem) -> Callable[..., Tensor]:
    torch.compiler.reset()  # workloads share their code, and would run into the limit on recompiles
    return torch.compile(problem.eager, dynamic=False)


def _onnx_runtime(problem: Problem) -> Callable[..., Tensor]:
    import onnxruntime

    class Model(torch.nn.Module):
        def forward(self, *inputs: Tensor) -> Tensor:
            return problem.eager(*inputs)

    names = [f"input{index}" for index in range(len(problem.inputs))]
    model = io.BytesIO()
    with warnings.catch_warnings():
        # The tracing exporter takes milliseconds, and writes nn.GRU as the node that ONNX Runtime has a kernel for.
        warnings.simplefilter("ignore")
        torch.onnx.export(Model(), tuple(problem.inputs), model, input_names=names, opset_version=17, dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.getvalue(), options, providers=["CPUExecutionProvider"])
    feed = {name: tensor.numpy() for name, tensor in zip(names, problem.inputs, strict=True)}
    feed = {argument.name: feed[argument.name] for argument in session.get_inputs()}
    return lambda *_: torch.from_numpy(session.run(None, feed)[0])


def contenders(problem: Problem, peers: Iterable[str]) -> dict[str, Callable[..., Tensor]]:
    """Our function, then the named peers. One that the problem does not offer here is left out."""
    written = {EAGER: problem.eager, **problem.others}
    derived = {COMPILED: _compiled, ONNX_RUNTIME: _onnx_runtime}
    functions = {FUSED: problem.fused}
    for name in peers:
        if name in written:
            functions[name] = written[name]
        elif name in derived:
            functions[name] = derived[name](problem)
    return functions

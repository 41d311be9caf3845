"""Serves pretrained models on the CPU: stock, patched and frozen, beside quantize_dynamic, ONNX Runtime and OpenVINO.

The models are downloaded from Hugging Face on first use. The text is the language reference that comes with Python.
"""

import argparse
import copy
import functools
import io
import itertools
import logging
import statistics
import tempfile
import warnings
import wave
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import fusedops
from benchmarks.harness.report import hardware
from fusedops.testing._timing import median_ratio, take_turns

MINILM, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOLLM2, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
QUERY, TURN, SAMPLE_RATE = "how do I catch more than one kind of exception?", 0.3, 16000
_PARAGRAPHS = (
    " ".join(each.split()) for key in sorted(topics) for each in topics[key].split("\n\n") if "   " not in each
)
PARAGRAPHS = list(dict.fromkeys(text for text in _PARAGRAPHS if len(text) > 150))

Serve = Callable[[], Any]


@dataclass
class Job:
    """A request is `model(*inputs)`. `judge` gets a contender's model or None, its result, and stock's result."""

    model: nn.Module
    inputs: tuple[Tensor, ...]
    judge: Callable[[Any, Tensor, Tensor], str]
    exports: bool = True


class Request(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.model, self.function = model, function
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.function(self.model, *inputs)


def _least_cosine(model: Any, got: Tensor, stock: Tensor) -> str:
    return f"cosine {F.cosine_similarity(got.flatten(1), stock.flatten(1)).min():.4f}"


def _embed(texts: list[str], length: int) -> Job:
    def embed(model: Any, tokens: Tensor, mask: Tensor) -> Tensor:
        return (model(tokens, mask)[0] * mask[..., None]).sum(1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    model = Request(transformers.AutoModel.from_pretrained(MINILM), embed)
    return Job(model, (batch.input_ids, batch.attention_mask), _least_cosine)


def rerank() -> Job:
    def judge(model: Any, got: Tensor, stock: Tensor) -> str:
        return f"scores off by {(got - stock).abs().max():.3f} in a range of {stock.max() - stock.min():.1f}"

    texts = [text for text in PARAGRAPHS if "exception" in text][:16]
    tokenizer = transformers.AutoTokenizer.from_pretrained(RERANKER)
    batch = tokenizer([QUERY] * len(texts), texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)
    inputs = batch.input_ids, batch.attention_mask, batch.token_type_ids
    return Job(Request(model, lambda model, *inputs: model(*inputs).logits), inputs, judge)


def _same_start(got: Tensor, stock: Tensor) -> str:
    same = sum(itertools.takewhile(bool, map(torch.equal, got, stock)))
    return f"first {same} of {len(stock)} tokens as stock's"


def generate() -> Job:
    def answer(model: Any, tokens: Tensor) -> Tensor:
        return model.generate(tokens, min_new_tokens=32, max_new_tokens=32, do_sample=False)[0, tokens.shape[1] :]

    def judge(request: Any, got: Tensor, stock: Tensor) -> str:
        loss = statistics.mean(request.model(row[None], labels=row[None]).loss.item() for row in text)
        return f"loss {loss:.4f}, {_same_start(got, stock)}"

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    text = tokenizer(" ".join(PARAGRAPHS[::8]), return_tensors="pt").input_ids[0, :2048].view(-1, 256)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    return Job(Request(model, answer), (tokenizer(QUERY, return_tensors="pt").input_ids,), judge, exports=False)


def _whisper(audio: Path) -> tuple[Any, Tensor]:
    with wave.open(str(audio)) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, SAMPLE_RATE):
            raise SystemExit(f"{audio} must be mono, with 16 bits at {SAMPLE_RATE} Hz")
        samples = numpy.frombuffer(file.readframes(file.getnframes()), numpy.int16) / 2**15
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    features = extract(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    return transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER), features


def transcribe(audio: Path) -> Job:
    model, features = _whisper(audio)
    request = Request(model, lambda model, features: model.generate(features, language="en")[0])
    return Job(request, (features,), lambda _, got, stock: _same_start(got, stock), exports=False)


def encode_speech(audio: Path) -> Job:
    model, features = _whisper(audio)
    return Job(Request(model.get_encoder(), lambda model, features: model(features)[0]), (features,), _least_cosine)


JOBS: dict[str, Callable[..., Job]] = {
    "embed": lambda: _embed([" ".join(PARAGRAPHS[start : start + 6]) for start in range(0, 96, 6)], 128),
    "embed-padded": lambda: _embed(PARAGRAPHS[:32], 256),
    "query": lambda: _embed([QUERY], 128),
    "rerank": rerank,
    "generate": generate,
    "transcribe": transcribe,
    "encode-speech": encode_speech,
}
NEED_AUDIO = ("transcribe", "encode-speech")
IN_TORCH: dict[str, Callable[[nn.Module], Any]] = {
    "stock": lambda model: None,
    "patch": fusedops.patch,
    "freeze": fusedops.freeze,
    "freeze-int8": lambda model: fusedops.freeze(model, "int8"),
    "torch-int8": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True),
}
EXPORTED = ("ort", "ort-int8", "openvino")


def _weight_bytes(model: nn.Module, is_quantised: bool) -> int:
    if is_quantised:  # its weights are not parameters
        torch.save(model.state_dict(), file := io.BytesIO())
        return file.tell()
    return sum(getattr(weight, "_bytes", weight).nbytes for weight in model.parameters())


def _exported(job: Job, name: str, path: Path) -> tuple[Serve, int]:
    """The graph has this request's shapes, which is the best case for a runtime."""
    feed = {f"input{index}": tensor.numpy() for index, tensor in enumerate(job.inputs)}
    if not path.exists():
        torch.onnx.export(job.model, job.inputs, path, input_names=list(feed), opset_version=17, dynamo=False)
    if name == "openvino":
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
        compiled = openvino.Core().compile_model(path, "CPU", settings | {"ENABLE_CPU_PINNING": False})
        return lambda: torch.from_numpy(compiled(feed)[0]), path.stat().st_size
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    if name == "ort-int8":
        source, path = path, path.with_suffix(".int8.onnx")
        if not path.exists():
            quantize_dynamic(source, path, op_types_to_quantize=["MatMul"], per_channel=True)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: torch.from_numpy(session.run(None, feed)[0]), path.stat().st_size


def race(name: str, job: Job, options: argparse.Namespace, folder: Path) -> None:
    requests: dict[str, Serve] = {}
    remarks = {}
    stock = job.model(*job.inputs)
    for contender in options.contenders:
        model = None
        if contender in IN_TORCH:
            IN_TORCH[contender](model := copy.deepcopy(job.model))
            requests[contender], size = (
                functools.partial(model, *job.inputs),
                _weight_bytes(model, contender == "torch-int8"),
            )
        elif job.exports:
            requests[contender], size = _exported(job, contender, folder / f"{name}.onnx")
        else:
            continue
        result = requests[contender]()
        remarks[contender] = f"{size / 1e6:8.0f} MB  {'' if options.no_accuracy else job.judge(model, result, stock)}"
    times = take_turns(requests, rounds=options.rounds, turn=TURN, label=name)
    padding = f", {1 - job.inputs[1].float().mean():.0%} padding" if len(job.inputs) > 1 else ""
    print(f"\n{name}: {' x '.join(map(str, job.inputs[0].shape))}{padding}")
    for contender, each in times.items():
        speedup = median_ratio(next(iter(times.values())), each) if each else 0
        speed = f"{statistics.median(each) * 1e3:9.2f} ms{speedup:7.2f}x" if each else ""
        print(f"  {contender:12}{speed}{remarks[contender]}", flush=True)


def main() -> None:
    contenders = [*IN_TORCH, *EXPORTED]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of: {' '.join(JOBS)} (default: all that can run)")
    parser.add_argument(
        "--contenders", nargs="+", choices=contenders, default=contenders, help="ratios are to the first"
    )
    parser.add_argument("--audio", type=Path, metavar="WAV", help="English speech, mono, 16 bits at 16 kHz")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the exported models there for the next run")
    parser.add_argument("--no-accuracy", action="store_true", help="measure only speed and memory")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5; 0 times nothing")
    options = parser.parse_args()
    runnable = [name for name in JOBS if options.audio or name not in NEED_AUDIO]
    if unknown := [name for name in options.jobs if name not in runnable]:
        parser.error(f"{unknown[0]!r} needs --audio" if unknown[0] in JOBS else f"no job is called {unknown[0]!r}")
    if options.threads < 1:
        parser.error("--threads must be at least 1")

    warnings.filterwarnings("ignore", "(?!fusedops)")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    print(f"{hardware('cpu')}, transformers {transformers.__version__}; {options.threads} threads")
    with tempfile.TemporaryDirectory() as temporary, torch.no_grad():
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        for name in options.jobs or runnable:
            race(name, JOBS[name](*[options.audio] * (name in NEED_AUDIO)), options, folder)


if __name__ == "__main__":
    main()

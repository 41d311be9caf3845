"""Fine-tunes pretrained models as people do, stock beside patched: padded real text, dropout, and a step of AdamW.

The models are downloaded from Hugging Face on first use. The text is the language reference that comes with Python.
"""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import fusedops
from benchmarks.harness.report import hardware
from fusedops.testing._timing import median_ratio, take_turns

DISTILBERT, SMOLLM2 = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M"
IGNORED, LABELLED_SHARE, TURN = -100, 0.15, 0.3


@dataclass
class Job:
    model: Any
    inputs: dict[str, Tensor]
    generates: bool = False


def _paragraphs(name: str, count: int, length: int, padding: float) -> dict[str, Tensor]:
    """`count` consecutive paragraphs, cut at `length` tokens, whose share of padding is nearest to `padding`."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = [" ".join(each.split()) for key in sorted(topics) for each in topics[key].split("\n\n")]
    texts = [text for text in texts if len(text) > 60]
    batch = tokenizer(texts, truncation=True, max_length=length, padding="max_length", return_tensors="pt")
    shares = 1 - batch.attention_mask.float().mean(1).unfold(0, count, 1).mean(1)
    start = int((shares - padding).abs().argmin())
    return {key: batch[key][start : start + count] for key in ("input_ids", "attention_mask")}


def classifier() -> Job:
    model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    return Job(model, _paragraphs(DISTILBERT, 16, 128, 0.45) | {"labels": torch.arange(16) % 2})


def masked_lm() -> Job:
    inputs = _paragraphs(DISTILBERT, 8, 92, 0.37)
    chosen = (torch.rand(8, 92) < LABELLED_SHARE) & inputs["attention_mask"].bool()
    mask_token = transformers.AutoTokenizer.from_pretrained(DISTILBERT).mask_token_id
    tokens = inputs["input_ids"]
    inputs |= {"input_ids": tokens.masked_fill(chosen, mask_token), "labels": tokens.masked_fill(~chosen, IGNORED)}
    return Job(transformers.AutoModelForMaskedLM.from_pretrained(DISTILBERT), inputs)


def smollm2(count: int = 6, length: int = 56, dtype: torch.dtype = torch.float32, **config: Any) -> Job:
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype, use_cache=False, **config)
    inputs = _paragraphs(SMOLLM2, count, length, 0.3)
    return Job(model, inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, IGNORED)})


def _with_lora(job: Job, layers: Any) -> Job:
    return Job(
        peft.get_peft_model(job.model, peft.LoraConfig(target_modules=layers, task_type="CAUSAL_LM")), job.inputs
    )


def lora() -> Job:
    return _with_lora(smollm2(), "all-linear")


def lora_bfloat16() -> Job:
    return _with_lora(smollm2(2, 32, torch.bfloat16, num_hidden_layers=4), "all-linear")


def lora_checkpointed() -> Job:
    job = smollm2()
    job.model.gradient_checkpointing_enable({"use_reentrant": False})
    return _with_lora(job, ["q_proj", "v_proj"])


def quantised_decoding() -> Job:
    """Not training: a model whose linear layers are not ours to run must be no slower patched."""
    job = smollm2()
    model = torch.ao.quantization.quantize_dynamic(job.model.eval(), {torch.nn.Linear})
    return Job(model, {"input_ids": job.inputs["input_ids"][:1, :12]}, generates=True)


_JOBS = classifier, masked_lm, smollm2, lora, lora_bfloat16, lora_checkpointed, quantised_decoding
JOBS: dict[str, Callable[[], Job]] = {job.__name__.replace("_", "-"): job for job in _JOBS}


def _stepper(job: Job, model: Any) -> Callable[[], Tensor]:
    if job.generates:
        options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "use_cache": True}
        return functools.partial(model.generate, **job.inputs, **options)
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], 2e-5, fused=True)

    def step() -> Tensor:
        loss = model(**job.inputs).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def race(name: str, rounds: int) -> None:
    torch.manual_seed(0)
    job = JOBS[name]()
    models = {kind: copy.deepcopy(job.model) for kind in ("stock", "patched")}
    fusedops.patch(models["patched"])
    steps = {kind: _stepper(job, model) for kind, model in models.items()}
    firsts = []
    for step in steps.values():
        torch.manual_seed(1)
        firsts.append([step() for _ in range(2)][-1].double())
    difference = ((firsts[1] - firsts[0]).abs().max() / firsts[0].abs().max()).item()
    times = take_turns(steps, device=torch.device("cpu"), rounds=rounds, turn=TURN, label=name)
    stock, patched = (statistics.median(times[kind]) * 1e3 for kind in steps)
    shape = "{} x {}".format(*job.inputs["input_ids"].shape)
    padding = 1 - job.inputs.get("attention_mask", torch.ones(1)).float().mean().item()
    speedup = median_ratio(times["stock"], times["patched"])
    print(f"{name:20}{shape:>9}{padding:9.0%}{stock:10.0f}{patched:12.0f}{speedup:9.2f}x{difference:12.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("jobs", nargs="*", help=f"some of: {' '.join(JOBS)} (default: all)")
    parser.add_argument("--threads", type=int, default=2, metavar="N", help="default: 2")
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="default: 5")
    options = parser.parse_args()
    if unknown := [name for name in options.jobs if name not in JOBS]:
        parser.error(f"no job is called {unknown[0]!r}; there are: {' '.join(JOBS)}")
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(options.threads)
    print(f"{hardware('cpu')}, transformers {transformers.__version__}; {options.threads} threads")
    print("The last column is how far the second step's loss, or the generated tokens, are from stock's.")
    print(f"{'':20}{'batch':>9}{'padding':>9}{'stock, ms':>10}{'patched, ms':>12}{'speed-up':>10}{'differs by':>12}")
    for name in options.jobs or JOBS:
        race(name, options.rounds)


if __name__ == "__main__":
    main()

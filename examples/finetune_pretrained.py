"""Fine-tunes a pretrained language model on Python's language reference, stock beside patched."""

import argparse
import copy
import statistics
import time
from pydoc_data.topics import topics

import torch
import transformers

import fusedops

BATCH, LENGTH = 4, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
name = parser.parse_args().model

words = max(topics.values(), key=len).split()
tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(words), verbose=False).input_ids
batches = torch.tensor(tokens[: 8 * BATCH * LENGTH]).view(-1, BATCH, LENGTH)

stock = transformers.AutoModelForCausalLM.from_pretrained(name).train()
models = {"stock": stock, "patched": copy.deepcopy(stock)}
optimizers = {kind: torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True) for kind, model in models.items()}

fusedops.patch(models["patched"])  # the one line; the optimizer that exists already stays valid

times: dict[str, list[float]] = {kind: [] for kind in models}
for step, batch in enumerate(batches):
    losses = []
    for kind, model in models.items():
        torch.manual_seed(step)  # the two then draw the same dropout masks
        start = time.perf_counter()
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizers[kind].step()
        optimizers[kind].zero_grad()
        times[kind].append(time.perf_counter() - start)
        losses.append(f"{kind} {loss.item():.4f}")
    print(f"step {step}: {', '.join(losses)}")
print(", ".join(f"{kind} {statistics.median(seconds) * 1e3:.0f} ms a step" for kind, seconds in times.items()))
print(fusedops.patch(models["patched"]))  # a second call reports what has run

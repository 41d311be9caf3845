"""The examples and the benchmark of whole models. Each runs in this process, which has imported transformers."""

import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from tests.nn.checks import never_unfused
from tests.patching import models

pytestmark = never_unfused

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_finetune_pretrained(tmp_path, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.ByT5Tokenizer()  # which needs no vocabulary file
    config = models.hugging_face("gpt2", vocab_size=len(tokenizer), resid_pdrop=0.1).stock.config
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["finetune_pretrained.py", str(tmp_path)])
    runpy.run_path(EXAMPLES / "finetune_pretrained.py", run_name="__main__")
    output = capsys.readouterr().out
    losses = [tuple(map(float, pair)) for pair in re.findall(r"stock ([\d.]+), patched ([\d.]+)", output)]
    assert "2 fused, 0 skipped" in output and len(losses) == 8
    assert all(patched == pytest.approx(stock, abs=2e-4) for stock, patched in losses)


def test_train_esmfold_and_gru(capsys):
    models.esmfold()
    runpy.run_path(EXAMPLES / "train_esmfold_and_gru.py", run_name="__main__")
    runs = [tuple(map(float, pair)) for pair in re.findall(r"loss ([\d.]+) -> ([\d.]+)", capsys.readouterr().out)]
    assert len(runs) == 4
    for stock, patched in (runs[:2], runs[2:]):
        assert patched == pytest.approx(stock, abs=1e-3) and patched[1] < 0.8 * patched[0]


def test_train_tagger(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_tagger.py", "--steps", "6"])
    runpy.run_path(EXAMPLES / "train_tagger.py", run_name="__main__")
    output = capsys.readouterr().out
    stock, patched = (tuple(map(float, pair)) for pair in re.findall(r"loss ([\d.]+) -> ([\d.]+)", output))
    assert "lstm: LSTM" in output and patched == pytest.approx(stock, abs=1e-3) and patched[1] < 0.95 * patched[0]


def test_the_benchmark_checks_and_races_a_model(capsys):
    models.esmfold()
    from benchmarks.models import compare

    compare("gru", torch.device("cpu"), steps=2, rounds=1)
    assert re.search(r"1 fused.*outputs differ.*losses differ.*inference.*train step", capsys.readouterr().out, re.S)

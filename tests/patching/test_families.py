"""A sample of `scripts/census.py`, and transformers' own ways of training and generating."""

import copy

import pytest
import torch

import fusedops
from tests.op_calls import RecordCalls

transformers = pytest.importorskip("transformers")
families = pytest.importorskip("tests.patching.families")

ALL = ["feed-forward", "attention", "loss", "RMS norm"]
IS_4 = transformers.__version__.startswith("4.")
SAMPLE = {
    "llama": ALL,
    "qwen3": ALL,
    "phi3": ALL,
    "gemma3_text": ALL,
    "t5": ["feed-forward", "loss", "RMS norm"] if IS_4 else ALL,
    "electra": ["feed-forward", "loss"] if IS_4 else ALL[:3],
    "gpt_neox": ALL[:3],
    "whisper": ["attention", "loss"],
}


@pytest.mark.parametrize("family", SAMPLE)
def test_a_family_trains_alike_on_our_operators(family):
    result = families.survey(family)
    assert not result.get("unbuilt") and not result.get("fault")
    assert result["ran"] == [*SAMPLE[family], "linear"] and result["linear loss"]


def test_generation_gives_the_same_tokens():
    stock = families.build("llama").eval()
    patched, prompt = copy.deepcopy(stock), families.batch(stock)["input_ids"][:1, :40]
    fusedops.patch(patched, keep_logits=False)
    options = {"max_new_tokens": 5, "do_sample": False, "use_cache": True}
    with RecordCalls() as record:
        assert torch.equal(patched.generate(prompt, **options), stock.generate(prompt, **options))
    assert record.count("gated_feedforward")


def test_trainer_follows_the_same_losses(tmp_path):
    pytest.importorskip("accelerate")
    stock = families.build("llama")
    patched, inputs = copy.deepcopy(stock), families.batch(stock)
    fusedops.patch(patched, keep_logits=False)
    data = [{name: rows[row] for name, rows in inputs.items()} for row in range(families.BATCH)]

    def losses(model):
        options = {"max_steps": 3, "logging_steps": 1, "learning_rate": 1e-3, "report_to": [], "use_cpu": True}
        options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True}
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", disable_tqdm=True, **options)
        trainer = transformers.Trainer(model, arguments, train_dataset=data)
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    with RecordCalls() as record:
        got = losses(patched)
    assert record.count("linear_cross_entropy") == 6 and got[-1] < got[0]
    assert got == pytest.approx(losses(stock), abs=2e-4)


def test_a_change_of_mode_leaves_every_block_fused():
    """transformers then deletes `forward` from the instances of the classes that it has kernels for."""
    model = families.build("llama").eval()
    fusedops.patch(model)
    for training in (True, False, True):
        model.train(training)
        vars(model.model.norm).pop("forward", None)
        for layer in model.model.layers:
            vars(layer.input_layernorm).pop("forward", None), vars(layer.post_attention_layernorm).pop("forward", None)
        with RecordCalls() as record:
            model(**families.batch(model))
        assert record.count("rms_norm") == 2 * families.LAYERS + 1

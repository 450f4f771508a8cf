"""Two fine-tunes of pretrained models, on short reviews made from a template."""

import random
from functools import cache

import torch

from .base import Model, fit_network

STEPS = 200
MINI_LM, DISTIL_GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"
THINGS = ["film", "meal", "hotel", "book", "concert", "journey", "lecture", "garden"]
DEGREES = ["", "very ", "rather ", "really quite "]
OPINIONS = [["dull", "awful", "poor", "tiring", "ugly"], ["fine", "lovely", "superb", "moving", "pleasant"]]


@cache
def tokenizer(checkpoint):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(checkpoint)
    loaded.pad_token = loaded.pad_token or loaded.eos_token
    return loaded


def reviews(checkpoint, labels):
    pick = random.choice
    texts = [f"The {pick(THINGS)} was {pick(DEGREES)}{pick(OPINIONS[label])}." for label in labels]
    return dict(tokenizer(checkpoint)(texts, padding=True, return_tensors="pt"))


def sentiment():
    """One label in ten is wrong, as in real data."""
    labels = torch.randint(2, (8,))
    return reviews(MINI_LM, labels) | {"labels": torch.where(torch.rand(8) < 0.1, 1 - labels, labels)}


def next_word():
    batch = reviews(DISTIL_GPT2, torch.randint(2, (2,)))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def fit_whole(callbacks, seed):
    from transformers import AutoModelForSequenceClassification

    net = AutoModelForSequenceClassification.from_pretrained(MINI_LM, num_labels=2)
    fit_network(net, sentiment, STEPS, callbacks, lr=5e-5, fused=True)


def fit_lora(callbacks, seed):
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    lora = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    net = get_peft_model(AutoModelForCausalLM.from_pretrained(DISTIL_GPT2), lora)
    fit_network(net, next_word, STEPS, callbacks, lr=1e-3)


FINE_TUNES = [
    Model("pretrained/MiniLM", fit_whole, ("transformers",), STEPS),
    Model("pretrained/distilgpt2-LoRA", fit_lora, ("transformers", "peft"), STEPS),
]

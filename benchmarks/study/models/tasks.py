"""Random batches of tasks that a tiny network learns in a hundred steps."""

from functools import cache

import torch
from sklearn.datasets import load_digits

BATCH, LENGTH, VOCABULARY, CLASSES = 8, 8, 32, 4
PAD, START, END, MASK, FIRST_WORD = range(5)
IGNORED = -100
MELS, FRAMES = 8, 16


def classes():
    return torch.randint(CLASSES, (BATCH,))


def sentences(topics):
    """Each topic has three words of its own, and a sentence draws on one topic."""
    return FIRST_WORD + 3 * topics[:, None] + torch.randint(3, (len(topics), LENGTH))


def next_word():
    words = sentences(classes())
    return {"input_ids": words, "labels": words}


def masked_word():
    words = sentences(classes())
    is_masked = torch.rand(words.shape).argsort() < 2
    return {"input_ids": words.masked_fill(is_masked, MASK), "labels": words.masked_fill(~is_masked, IGNORED)}


def topic():
    """Half of the sentences are padded."""
    topics = classes()
    words = sentences(topics)
    words[::2, -2:] = PAD
    return {"input_ids": words, "attention_mask": (words != PAD).long(), "labels": topics}


def reply():
    topics = classes()
    return {"input_ids": sentences(topics), "labels": sentences(topics)}


@cache
def digits():
    data = load_digits()
    return torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1, torch.tensor(data.target)


def digit():
    images, labels = digits()
    rows = torch.randint(len(labels), (2 * BATCH,))
    return {"pixel_values": images[rows], "labels": labels[rows]}


def captioned_digit():
    """Different digits, each with a caption that names it."""
    images, labels = digits()
    shown = torch.randperm(10)[:BATCH]
    rows = torch.multinomial((labels == shown[:, None]).float(), 1)[:, 0]
    captions = torch.tensor([[START, FIRST_WORD + number, VOCABULARY - 1] for number in shown])
    return {"pixel_values": images[rows], "input_ids": captions, "return_loss": True}


def tone():
    pitches = classes()
    phases = 0.4 * (1 + pitches[:, None]) * torch.arange(128) + 6.28 * torch.rand(BATCH, 1)
    return {"input_values": phases.sin() + 0.3 * torch.randn(phases.shape), "labels": pitches}


def spectrograms(pitches):
    bands = torch.eye(MELS)[2 * pitches]
    return 2 * bands[:, :, None] + 0.5 * torch.randn(len(pitches), MELS, FRAMES)


def pitch():
    pitches = classes()
    return {"input_values": spectrograms(pitches).transpose(1, 2).contiguous(), "labels": pitches}


def transcript():
    pitches = classes()
    return {"input_features": spectrograms(pitches), "labels": sentences(pitches)}

"""How the targets of a loss over sequences stand to the tokens that went in."""

from collections.abc import Collection, Sequence

import numpy as np

from ...diagnosis.summaries import Tokens
from ...schema import Floats, Mask

_OFFSETS = (1, 0, 2, -1, 3)  # The right one comes first, and wins a tie.
_FEWEST_PAIRS = 12
_SHARE_OF_ONE_TARGET = 0.95
_LONGEST_LABEL = 2  # An answer of so few tokens is a class, and no text that must end.


def compare_tokens(
    targets: Floats,
    counted: Mask,
    inputs: Sequence[Floats],
    attended: Floats | None,
    ends: Collection[int],
    is_direct: bool,
) -> Tokens:
    """Each of `inputs` has a row for each sequence, which is as long as its targets or longer by one."""
    shape = len(inputs[0]), -1
    targets, counted = targets.reshape(shape), counted.reshape(shape)
    offsets = [_offset(targets, counted, each) for each in inputs]
    # Positions and segments have embeddings too, but their rows are much alike.
    best = max(range(len(inputs)), key=lambda n: (offsets[n] is not None, inputs[n].var(axis=0).sum()))
    tokens = inputs[best]
    if attended is not None and attended.shape != tokens.shape:
        attended = None

    # The last position may have no next token.
    stops = counted[:, : tokens.shape[1] - 2] & ~counted[:, 1 : tokens.shape[1] - 1]
    masked_ends = 0
    if attended is not None and counted.sum(axis=1).max() > _LONGEST_LABEL:
        masked_ends = int((stops & np.isin(tokens[:, 2:], list(ends)) & (attended[:, 2:] == 1)).sum())
    return Tokens(
        offset=offsets[best],
        is_direct=is_direct,
        padding=_share_of_padding(targets, counted, tokens, attended),
        stops=int(stops.sum()),
        ends=int(np.isin(targets[counted], list(ends)).sum()) if ends else None,
        masked_ends=masked_ends,
    )


def _offset(targets: Floats, counted: Mask, tokens: Floats) -> int | None:
    """A run of one token fits any offset, so only its first target has a say."""
    telling = counted & (np.diff(targets, axis=1, prepend=np.nan) != 0)
    rows, positions = telling.nonzero()
    for offset in _OFFSETS:
        is_within = (positions + offset >= 0) & (positions + offset < tokens.shape[1])
        row, position = rows[is_within], positions[is_within]
        matches = targets[row, position] == tokens[row, position + offset]
        # One value at one place, such as a first token that is also a class, may match by chance.
        is_varied = len(set(position)) > 1 and len(set(targets[row, position])) > 1
        if len(matches) >= _FEWEST_PAIRS and is_varied and matches.all():
            return offset
    return None


def _share_of_padding(targets: Floats, counted: Mask, tokens: Floats, attended: Floats | None) -> float:
    """A run of mask tokens looks like padding, but is attended to, and has targets that differ."""
    is_padding = _is_padding(tokens)
    if attended is not None:
        is_padding &= attended == 0
    there = targets[is_padding[:, : targets.shape[1]] & counted]
    _, counts = np.unique(there, return_counts=True)
    if not there.size or counts.max() < _SHARE_OF_ONE_TARGET * there.size:
        return 0.0
    return float(there.size / counted.sum())


def _is_padding(tokens: Floats) -> Mask:
    """Where one token repeats up to the start or the end of its row, if it is the same in several rows."""
    found = np.zeros(tokens.shape, bool)
    for rows, marks in ((tokens, found), (tokens[:, ::-1], found[:, ::-1])):
        is_run = np.logical_and.accumulate(rows == rows[:, :1], axis=1)
        fillers = rows[is_run[:, 1], 0]
        if len(fillers) > 1 and (fillers == fillers[0]).all():
            marks |= is_run & is_run[:, 1:2]
    found[(tokens == tokens[:, :1]).all(axis=1)] = False  # Such as the ids of one segment.
    found[:, :-1] &= found[:, 1:]  # The last padding on the left predicts the first real token.
    return found

"""Results that are still on their devices, and how many of them come to the host in one transfer."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..schema import Floats
from . import devices
from .devices import Download


class Part:
    """An array of float64 that may be on a device, on its way from there, or on the host.

    Attributes:
        place: Where it belongs in its result.
        on_device: The array, until it is fetched.
    """

    __slots__ = "_array", "_transit", "on_device", "place"

    def __init__(self, place: Any, values: Tensor | Floats) -> None:
        self.place = place
        self.on_device: Tensor | None = None
        self._transit: tuple[Download, int, torch.Size] | None = None
        if isinstance(values, np.ndarray):
            self._array = values
        elif devices.is_host(values.device):
            self._array = values.numpy()
        else:
            self.on_device = values

    def send_with(self, download: Download, start: int) -> int:
        """Take the array from this download. Returns where it ends there."""
        assert self.on_device is not None
        shape = self.on_device.shape
        self._transit, self.on_device = (download, start, shape), None
        return start + shape.numel()

    def array(self) -> Floats:
        if self.on_device is not None:
            self.send_with(Download(self.on_device.reshape(-1), wait=True), 0)
        if self._transit:
            download, start, shape = self._transit
            self._array, self._transit = download.result()[start : start + shape.numel()].reshape(shape), None
        return self._array


class Pending:
    """A result whose work has been started. Reading it waits for that work, so `fetch` many at once first."""

    def __init__(self) -> None:
        self.parts: list[Part] = []


def fetch(results: Iterable[Pending], *, wait: bool = True) -> list[Download]:
    """Bring these results to the host, with one transfer from each device that holds a part of them."""
    by_device: defaultdict[torch.device, dict[Part, Tensor]] = defaultdict(dict)
    for result in results:
        for part in result.parts:
            if part.on_device is not None:
                by_device[part.on_device.device][part] = part.on_device.reshape(-1)
    downloads = []
    for parts in by_device.values():
        download = Download(torch.cat(list(parts.values())), wait=wait)
        downloads.append(download)
        start = 0
        for part in parts:
            start = part.send_with(download, start)
    return downloads


class Numbers(Pending):
    """A copy of some scalars."""

    def __init__(self, numbers: Iterable[Tensor | float]) -> None:
        super().__init__()
        self._numbers: list[Any] = list(numbers)
        on_devices: dict[object, dict[int, Tensor]] = {}
        for place, number in enumerate(self._numbers):
            if not isinstance(number, Tensor):
                continue
            if devices.is_host(number.device):
                self._numbers[place] = on_host_if_free(number)
            else:
                on_devices.setdefault((number.device, number.dtype), {})[place] = number.detach().reshape(())
        for group in on_devices.values():
            self.parts.append(Part(list(group), devices.as_float64(torch.stack(list(group.values())).real)))

    def values(self) -> list[float]:
        for part in self.parts:
            for place, value in zip(part.place, part.array().tolist(), strict=True):
                self._numbers[place] = value
        return list(map(float, self._numbers))


class NamedNumbers(Numbers):
    def __init__(self, numbers: Mapping[str, Tensor | float]) -> None:
        super().__init__(numbers.values())
        self._names = list(numbers)

    def by_name(self) -> dict[str, float]:
        fetch([self])
        return dict(zip(self._names, self.values(), strict=True))


def on_host_if_free(number: Tensor) -> Tensor | float:
    """The value of a one-element tensor, unless that means waiting for a device."""
    return float(number.item().real) if devices.is_host(number.device) else number


class Elements(Pending):
    """A copy of some small vectors, end to end."""

    def __init__(self, vectors: Sequence[Tensor]) -> None:
        super().__init__()
        self.sizes = np.array([len(vector) for vector in vectors], dtype=np.int64)
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for row, vector in enumerate(vectors):
            groups[vector.device, vector.dtype].append(row)
        with torch.no_grad():
            for rows in groups.values():
                self.parts.append(Part(rows, devices.as_float64(torch.cat([vectors[row] for row in rows]))))

    @cached_property
    def values(self) -> Floats:
        owners = np.repeat(np.arange(len(self.sizes)), self.sizes)
        values = np.empty(len(owners))
        for part in self.parts:
            values[np.isin(owners, part.place)] = part.array()
        return values

    def vectors(self) -> list[Floats]:
        ends = np.cumsum(self.sizes).tolist()
        return [self.values[end - size : end] for size, end in zip(self.sizes.tolist(), ends, strict=True)]

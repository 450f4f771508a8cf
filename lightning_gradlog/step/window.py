"""What gathers between two optimizer steps."""

from collections.abc import Mapping

from torch import Tensor

from ..diagnosis.evidence import Batches
from ..tensors import sharding
from ..tensors.pending import Numbers, on_host_if_free

_MOST_WAITING = 1024


class Window:
    """The micro-batches of the coming step: their losses and logged scalars, still on their device.

    Attributes:
        losses: Terms whose sum is that of all the window's losses, of which there are `loss_count`.
        batches: Which of the loader's batches these are, if the loop tells.
    """

    def __init__(self) -> None:
        self.scalars: dict[str, Tensor | float] = {}
        self.forget_losses()

    def forget_losses(self) -> None:
        self.losses: list[Tensor | float] = []
        self.loss_count = 0
        self.batches: Batches | None = None
        self._last_batch: Batches | None = None

    def add_batch(self, batch: Batches | None) -> None:
        """A batch may be added again."""
        if batch and batch is not self._last_batch:
            before = self.batches
            self.batches = before._replace(number=before.number + batch.number) if before else batch
            self._last_batch = batch

    def add_loss(self, loss: Tensor | float) -> None:
        if isinstance(loss, Tensor) and loss.numel() != 1:
            return
        number = on_host_if_free(loss) if type(loss) is Tensor else loss
        self.losses.append(sharding.as_number(number))
        self.loss_count += 1
        if len(self.losses) > _MOST_WAITING:  # A loop whose steps we never see must not fill the memory.
            self.losses = [sum(Numbers(self.losses).values())]

    def add_scalars(self, scalars: Mapping[str, Tensor | float]) -> None:
        for name, value in scalars.items():
            self.scalars.pop(name, None)  # The latest comes last.
            self.scalars[name] = sharding.as_number(value)

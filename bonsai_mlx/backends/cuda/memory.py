"""A card's memory, allocated and freed in the order of its one stream."""

from cuda.bindings import driver as cu

from bonsai_mlx.backends.cuda.driver import Card, checked


class DeviceAllocation:
    """Bytes on the card, which go back to the driver's pool with the last reference to them."""

    def __init__(self, card: Card, size: int) -> None:
        self.address = int(checked(cu.cuMemAllocAsync(max(size, 1), card.stream)))
        card.release_with(self, cu.cuMemFreeAsync, self.address, card.stream)

"""Which devices a base is loaded on, and how much room they have."""

import torch

from editledger.errors import BadInput
from editledger.models.memory import available

_WEIGHTS_SHARE = 0.85
"""Of a card's free memory, the most that weights take before they spread to other cards."""


def choose_devices(wanted: str | None, weights: int = 0) -> list[torch.device]:
    """Those named, as in "cuda:0,cuda:1". By default: the first card if the weights fit it, all cards, or the CPU."""
    if wanted:
        devices = list(dict.fromkeys(_device(name.strip()) for name in wanted.split(",")))
        if len(devices) > 1 and any(device.type != "cuda" for device in devices):
            raise BadInput(f"A base can span CUDA cards only, as in cuda:0,cuda:1, and {wanted!r} names another.")
        return devices
    cards = _cards()
    if not cards:
        return [torch.device("cpu")]
    return cards[:1] if weights <= room_for_weights(cards[0]) else cards


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":  # Apple's MPS shares the main memory
        return available()
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def room_for_weights(device: torch.device) -> int:
    return int(_WEIGHTS_SHARE * free_bytes(device))


def ran_out(error: BaseException) -> bool:
    """Only CUDA has a class for it. The allocators of the CPU and of MPS raise a plain RuntimeError."""
    said = "allocate memory" in str(error) or "out of memory" in str(error)
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def _cards() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=torch.device(name)).device
    except (RuntimeError, AssertionError, ImportError):
        here = ", ".join(["cpu", *map(str, _cards())])
        raise BadInput(f"There is no device {name!r} here. This machine has {here}.") from None

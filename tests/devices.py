"""Two pretended CUDA cards. Values stay on the CPU, and each storage is marked with the card that it would be on."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
CARDS = [torch.device("cuda", 0), torch.device("cuda", 1)]
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
_WAITING = {"cpu", "item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}
_ASKING = {"_has_compatible_shallow_copy_type", "__set__", "view_as", "expand_as", "copy_", "grad"}


class WrongDevice(BaseException):
    """Not an Exception, so that no fallback can swallow it."""


def place_of(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.is_meta:
            return tensor.device
        return CPU if tensor.is_sparse or tensor.is_mkldnn else getattr(tensor.untyped_storage(), "card", CPU)


def _mark(result, place):
    for tensor in tree_leaves(result):
        if isinstance(tensor, torch.Tensor) and not tensor.is_sparse and not tensor.is_mkldnn:
            tensor.untyped_storage().card = place
    return result


def _named(device):
    device = torch.device(device)
    return CARDS[device.index or 0] if device.type == "cuda" else device


class _Cards(TorchFunctionMode):
    """Raises where CUDA would: on operands from two devices, and on a card's tensor as a numpy array."""

    transfers = 0
    """To the host, each of which would wait for the card."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu", "is_cuda"):
            place = place_of(args[0])
            return {"device": place, "is_cpu": place == CPU, "is_cuda": place in CARDS}[function.__self__.__name__]
        if name in _WAITING and place_of(args[0]) in CARDS:
            self.transfers += 1
        if name in ("to", "cpu"):
            return self._moved(*args, **kwargs) if name == "to" else self._moved(args[0], CPU)
        if name in ("numpy", "__array__") and place_of(args[0]) in CARDS:
            raise WrongDevice("A tensor on a card was read as a numpy array.")
        if kwargs.get("device") is not None and _named(kwargs["device"]) in CARDS:
            card = _named(kwargs["device"])
            return _mark(function(*args, **kwargs | {"device": CPU}).clone(), card)
        tensors = [own for own in tree_leaves((args, kwargs)) if isinstance(own, torch.Tensor)]
        if name in _INDEXING:  # indices may lie on the CPU, and so may a value that is assigned
            tensors = [args[0], *(own for own in tensors if place_of(own) != CPU)]
        places = {place_of(own) for own in tensors if own.ndim or place_of(own) != CPU}
        if len(places) > 1 and name not in _ASKING:
            raise WrongDevice(f"{name} was given tensors on {' and '.join(sorted(map(str, places)))}.")
        result = function(*args, **kwargs)
        moves = kwargs.get("device") is not None or name in _ASKING
        return _mark(result, *places) if places & {*CARDS} and not moves else result

    @staticmethod
    def _moved(tensor, *args, device=None, dtype=None, copy=False, **_):
        for given in args:
            if isinstance(given, torch.Tensor):
                device, dtype = place_of(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None and not isinstance(given, bool):
                device = f"cuda:{given}" if isinstance(given, int) else given
        place = place_of(tensor) if device is None else _named(device)
        if place.type == "meta":
            return tensor.to(place, dtype or tensor.dtype)
        return _mark(tensor.to(dtype or tensor.dtype, copy=copy or place != place_of(tensor)), place)


@contextmanager
def two_cards(free=1 << 32):
    answers = {"device_count": 2, "get_device_name": "Pretended", "mem_get_info": (free, free)}
    answers |= {"memory_reserved": 0, "memory_allocated": 0}
    with ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(f"torch.cuda.{name}", return_value=answer))
        yield stack.enter_context(_Cards())


class PeakCounter(TorchDispatchMode):
    """The most bytes that tensors made inside it held at once. On the meta device it costs no memory."""

    def __init__(self):
        super().__init__()
        self.held = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {id(own.untyped_storage()) for own in tree_leaves((args, kwargs)) if _dense(own)}
        for storage in (own.untyped_storage() for own in tree_leaves(result) if _dense(own)):
            if id(storage) not in given and storage not in self._seen:
                self._seen.add(storage)
                self.held += storage.nbytes()
                self.peak = max(self.peak, self.held)
                weakref.finalize(storage, self._freed, storage.nbytes())
        return result

    def _freed(self, size):
        self.held -= size


def _dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided

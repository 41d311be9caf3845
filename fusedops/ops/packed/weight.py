"""A frozen weight: a tensor whose only memory is the packed bytes.

torch hands it every operator. A product or a lookup reads the bytes. A view is another FrozenWeight of the same bytes.
Any other operator gets an unpacked copy, which is packed again if the operator wrote to it. The only copy that
lasts is a state dict's, which loans.py keeps equal to the weight.

Pickles name `_reopen` and `Packing`.
"""

import copy
import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from fusedops import _torch
from fusedops._torch import tree_leaves, tree_map_only
from fusedops.ops._plain_tensors import is_plain
from fusedops.ops.packed import loans, ops

PANEL_OUTPUTS = 16  # the toolkit's kPanelOutputs
INT8 = "int8"
FORMATS = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}

_aten = torch.ops.aten
_OWN_ATTRIBUTES = ("_bytes", "_packing", "_whole", "_has_copy", "_is_param")
_GRADIENT_HOOK = "fusedops.freeze"
_STILL_LENT = (
    "fusedops: a frozen model runs slower while its state dict is held, since each call checks that dict for writes. "
    "Delete the dict, or keep a copy.deepcopy of it"
)
_NO_MEMORY = (
    "fusedops: a frozen weight has no dense memory to read or share. `clone()` and `state_dict()` give plain copies, "
    "and fusedops.unpatch(model) makes the weights dense again"
)


class Packing(NamedTuple):
    format: str
    outputs: int
    inputs: int
    dtype: torch.dtype
    is_out_by_in: bool  # the order of the dense weight's elements, to which a view's strides refer

    def unpack(self, bytes: Tensor) -> Tensor:
        """The whole weight, flat."""
        dense: Tensor = ops.unpack_weight(bytes, *self[:4])
        return (dense if self.is_out_by_in else dense.t()).reshape(-1)

    def pack(self, flat: Tensor) -> Tensor:
        format, outputs, inputs, _, is_out_by_in = self
        dense = flat.view(outputs, inputs) if is_out_by_in else flat.view(inputs, outputs).t()
        packed: Tensor = ops.pack_weight(dense, format)
        return packed


class Factor(NamedTuple):
    """A weight as the packed operators take it."""

    bytes: Tensor
    format: str
    outputs: int
    inputs: int


class FrozenWeight(Tensor):
    _bytes: Tensor
    _packing: Packing
    _whole: bool | None  # for the whole weight, whether it is seen as [outputs, inputs]
    _has_copy: bool

    __torch_function__ = _torch.no_torch_function

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Any:
        """accelerate and others replace a parameter with `type(old)(data, requires_grad=...)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def of(
        cls, bytes: Tensor, packing: Packing, shape: Any, strides: Any, offset: int, dtype: Any, copy: Any = None
    ) -> Any:
        """With a dense `copy`, it has a storage for another tensor to take. See `_before_set_data`."""
        _watch_set_data()
        self: Any
        options = {"dtype": dtype, "device": bytes.device}
        if copy is None:
            size = packing.outputs * packing.inputs * packing.dtype.itemsize
            self = _torch.without_memory(cls, shape, strides, offset, size, _NO_MEMORY, **options)
        else:
            self = _torch.make_wrapper_subclass(cls, shape, strides, offset, **options)
            _torch.lend_storage(self, copy)
        self._bytes, self._packing, self._has_copy = bytes, packing, copy is not None
        whole = range(packing.outputs)
        self._whole = next((order for order in (True, False) if self._outputs(order) == whole), None)
        return self

    def _outputs(self, is_out_by_in: bool) -> range | None:
        """If it is a run of whole outputs, seen as [outputs, inputs] or else transposed: which outputs. Or None."""
        _, outputs, inputs, dtype, is_stored_so = self._packing
        if self.dim() != 2 or self.dtype != dtype:
            return None
        order, strides = 1 if is_out_by_in else -1, (inputs, 1) if is_stored_so else (1, outputs)
        (count, width), (first, rest) = self.shape[::order], divmod(int(self.storage_offset()), strides[0])
        fits = self.stride()[::order] == strides and width == inputs and rest == 0 and first < first + count <= outputs
        return range(first, first + count) if fits else None

    def _geometry(self) -> tuple[Any, ...]:
        return tuple(self.shape), self.stride(), self.storage_offset(), self.dtype

    def _viewed(self, *arguments: Any) -> "FrozenWeight":
        with torch.inference_mode(self.is_inference()):  # as for torch's own views
            return FrozenWeight.of(self._bytes, self._packing, *arguments)

    def _current_bytes(self, is_call: bool = False) -> Tensor:
        """The bytes, after packing any write to a state dict. With `is_call`, warns if the dict is still held."""
        if loans.active and (loan := loans.active.get(id(self._bytes))):
            loan.settle()
            if is_call and id(self._bytes) in loans.active:
                warnings.warn(_STILL_LENT, stacklevel=1)
        return self._bytes

    def _unpack(self) -> Tensor:
        return self._packing.unpack(self._current_bytes())

    def _within(self, flat: Tensor) -> Tensor:
        flat = flat if flat.dtype == self.dtype else flat.view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def dense(self) -> Tensor:
        """A plain copy."""
        return self._within(self._unpack()).detach()

    def lend(self) -> Tensor:
        """A plain tensor that stays equal to the weight. While tracing, the weight itself: a graph has no loans."""
        is_traced = torch.compiler.is_dynamo_compiling() or not _torch.has_address(self._bytes)
        return self if is_traced else loans.lend(self)

    @classmethod
    @_torch.never_compiled_alone
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op in SHORT_WAYS and not kwargs and (out := SHORT_WAYS[op](*args)) is not None:
            return out
        # Under inference mode, composite operators arrive whole. Only their parts tell a view from a copy.
        is_nested = any(isinstance(each, Tensor) and each.is_nested for each in args)  # those have their own kernels
        if not is_nested and (out := _torch.run_composite(op, args, kwargs)) is not NotImplemented:
            return out
        if torch.Tag.inplace_view in op.tags or op.overloadpacket in (_aten.set_, _aten.resize_, _aten.resize_as_):
            _refuse(f"a frozen weight does not support {op.overloadpacket.__name__}")
        if op.namespace == "c10d":  # whose operators write without saying so, and may finish later
            _refuse("torch.distributed cannot send or receive a frozen weight")
        return _view(op, args, kwargs) if op.is_view and type(args[0]) is cls else _on_copies(op, args, kwargs)

    # What does not go through an operator.

    @property
    def data(self) -> Tensor:
        is_real = _torch.has_address(self._bytes) and not _torch.has_dispatch_modes()
        return self._viewed(*self._geometry(), self.dense()) if is_real else self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """The weight must share the memory of `value` from now on, so it cannot stay packed."""
        if not isinstance(value, Tensor):
            raise TypeError(f"Variable data has to be a tensor, but got {type(value).__name__}")
        is_frozen = type(value) is FrozenWeight
        if value is UNCHANGED or (is_frozen and _identity(value) == _identity(self)):
            return
        if not is_frozen:
            message = "fusedops: a frozen weight was converted or given new data, and is dense until `freeze` is called"
            warnings.warn(message, stacklevel=1)
        become(self, value)

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it could not reach the weight."""
        array = self.dense().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def data_ptr(self) -> NoReturn:
        raise RuntimeError(_NO_MEMORY)

    const_data_ptr = data_ptr

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.data_ptr()

    def apply_(self, callable: Any) -> Any:
        return self.copy_(self.dense().apply_(callable))

    def share_memory_(self) -> "FrozenWeight":
        self._current_bytes().share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._bytes.is_shared())

    def __repr__(self) -> str:  # type: ignore[override]
        values = self.dense() if _torch.has_address(self._bytes) else tuple(self.shape)
        return f"FrozenWeight({self._packing.format}, {values})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if self.dim() == 0 else super().__format__(specification)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        flags = self.requires_grad, isinstance(self, nn.Parameter)
        return _reopen, (self._current_bytes(), self._packing, self._geometry(), *flags, _users_attributes(self))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _reopen(*copy.deepcopy(self.__reduce_ex__(2)[1], memo))

    # For torch.compile and torch.export.

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        self._current_bytes(is_call=True)  # compiled code calls this at each run, to check its guards
        return ["_bytes"], (tuple(self._packing), self.storage_offset(), self.dtype)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> "FrozenWeight":
        return FrozenWeight.of(inner["_bytes"], Packing(*context[0]), shape, strides, *context[1:])


# Assigning this to a frozen weight's `data` leaves it as it is.
UNCHANGED = torch.empty(0, device="cpu")


def _before_set_data(target: Tensor, source: Tensor) -> None:
    """`target.data = source` takes the source's storage. Only a frozen weight's `data` has one, which holds a copy."""
    if type(source) is FrozenWeight and type(target) is not FrozenWeight:
        if not source._has_copy:
            _refuse("a frozen weight has no memory to share with another tensor, so assign its `clone()`")
        _torch.lend_storage(source, source.dense())  # the weight may have changed since


@functools.cache
def _watch_set_data() -> Any:
    """From the first frozen weight on, so that importing fusedops changes nothing in torch."""
    return _torch.hook_set_data(_before_set_data)


def pack(dense: Tensor, format: str, is_out_by_in: bool) -> FrozenWeight:
    matrix = dense.detach() if is_out_by_in else dense.detach().t()
    packing = Packing(format, matrix.shape[0], matrix.shape[1], dense.dtype, is_out_by_in)
    return FrozenWeight.of(ops.pack_weight(matrix, format), packing, dense.shape, (dense.shape[1], 1), 0, dense.dtype)


def factor_of(weight: Any, is_out_by_in: bool = True) -> Factor | None:
    """None unless `weight` is a frozen weight in this order, or a run of its outputs that starts at a panel."""
    if type(weight) is not FrozenWeight:
        return None
    format, outputs, inputs, _, _ = weight._packing
    bytes = weight._current_bytes(is_call=True)
    if weight._whole is is_out_by_in:
        return Factor(bytes, format, outputs, inputs)
    part = weight._outputs(is_out_by_in)
    if part is None or part.start % PANEL_OUTPUTS:
        return None
    size = len(bytes) // -(-outputs // PANEL_OUTPUTS)
    first, end = part.start // PANEL_OUTPUTS, -(-part.stop // PANEL_OUTPUTS)
    return Factor(bytes[first * size : end * size], format, len(part), inputs)


def multiply(x: Any, weight: Any, bias: Any, is_out_by_in: bool) -> Tensor | None:
    """A linear layer, which autograd does not see. None for a call that the kernel does not take."""
    if (factor := factor_of(weight, is_out_by_in)) is None:
        return None
    (bytes, format, outputs, inputs), dtype = factor, weight._packing.dtype
    if not fits(x, dtype, inputs) or not (bias is None or is_bias(bias, dtype, outputs)):
        return None
    out: Tensor = ops.packed_linear(x, bytes, bias, format, outputs)
    return out


def fits(x: Any, dtype: torch.dtype, width: int) -> bool:
    return is_plain(x) and x.dtype is dtype and x.is_cpu and x.shape[-1:] == (width,)


def is_bias(bias: Any, dtype: torch.dtype, width: int) -> bool:
    return bias is None or (is_plain(bias) and bias.dtype is dtype and bias.is_cpu and bias.shape == (width,))


def become(tensor: Tensor, value: Tensor) -> None:
    """Gives `tensor` the class and the memory of `value`. It stays the same object, so whoever holds it follows."""
    with torch.inference_mode(False):
        new = value.detach()
        new = nn.Parameter(new, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else new
        is_alike = (tensor.shape, tensor.dtype, tensor.device) == (new.shape, new.dtype, new.device)
        if tensor.grad is not None and is_alike:
            new.grad = tensor.grad
    vars(new).update(_users_attributes(tensor))
    _torch.swap_tensors(tensor, new)
    _guard_gradient(tensor)
    if new.requires_grad:  # it now is what earlier graphs lead to, so a gradient that reached it would be lost
        new._backward_hooks = OrderedDict({_GRADIENT_HOOK: _refuse_late_gradient})


def _guard_gradient(tensor: Any) -> None:
    """Makes a frozen weight refuse a gradient. Assigning the hooks again attaches them to the swapped-in tensor."""
    hooks = tensor._backward_hooks if tensor._backward_hooks is not None else OrderedDict()
    hooks.pop(_GRADIENT_HOOK, None)
    if type(tensor) is FrozenWeight:
        hooks[_GRADIENT_HOOK] = _refuse_gradient
    tensor._backward_hooks = hooks or None
    tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def _refuse_gradient(grad: Tensor) -> NoReturn:
    raise RuntimeError(
        "fusedops: a frozen weight has no gradient. To train it, call fusedops.unpatch(model); "
        "to train or differentiate something else, call requires_grad_(False) on the frozen weights"
    )


def _refuse_late_gradient(grad: Tensor) -> NoReturn:
    raise RuntimeError("fusedops: a weight was frozen or made dense between the forward and the backward pass")


def _refuse(reason: str) -> NoReturn:
    raise RuntimeError(f"fusedops: {reason}; fusedops.unpatch(model) makes the weights dense again")


def _identity(weight: Any) -> tuple[Any, ...]:
    return id(weight._bytes), *weight._geometry()


def _users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in _OWN_ATTRIBUTES}


def _reopen(bytes: Tensor, packing: Packing, geometry: Any, needs_grad: bool, is_parameter: bool, state: Any) -> Any:
    if not bytes.is_cpu:
        _refuse(f"a frozen weight opens only on the CPU, got {bytes.device}")
    weight: Tensor = FrozenWeight.of(bytes, packing, *geometry)
    weight = nn.Parameter(weight, needs_grad) if is_parameter else weight.requires_grad_(needs_grad)
    vars(weight).update(state)
    _guard_gradient(weight)
    return weight


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    """torch works out the view on a tensor with no memory."""
    weight, packing = args[0], args[0]._packing
    with _torch.without_dispatch_modes():
        flat = torch.empty(packing.outputs * packing.inputs, dtype=packing.dtype, device="meta")
        views = op(weight._within(flat), *args[1:], **kwargs)
    return tree_map_only(Tensor, lambda view: weight._viewed(*FrozenWeight._geometry(view)), views)


def _on_copies(op: Any, args: Any, kwargs: Any) -> Any:
    flats: dict[int, Tensor] = {}  # views of one weight share a copy
    originals: dict[int, tuple[Tensor, FrozenWeight]] = {}

    def unpacked(weight: FrozenWeight) -> Tensor:
        if id(weight._bytes) not in flats:
            flats[id(weight._bytes)] = weight._unpack()
        dense = weight._within(flats[id(weight._bytes)])
        originals[id(dense)] = dense, weight
        return dense

    args, kwargs = tree_map_only(FrozenWeight, unpacked, (args, kwargs))
    out = op(*args, **kwargs)
    targets = tree_leaves(_torch.written_arguments(op, args, kwargs))
    written = {id(dense): originals[id(dense)] for dense in targets if id(dense) in originals}
    if not written:
        return out
    if any(dense.shape != weight.shape for dense, weight in written.values()):
        _refuse("a frozen weight cannot be resized")
    for key, weight in {id(weight._bytes): weight for _, weight in written.values()}.items():
        weight._bytes.copy_(weight._packing.pack(flats[key]))
        if loan := loans.active.get(key):
            loan.follow(weight._bytes)
    return tree_map_only(Tensor, lambda each: written[id(each)][1] if id(each) in written else each, out)


def _look_up(weight: Any, indices: Any, *options: Any) -> Tensor | None:
    """The options of `embedding` bear only on its gradient."""
    factor = factor_of(weight)
    if factor is None or not (is_plain(indices) and indices.is_cpu and indices.dtype in (torch.int64, torch.int32)):
        return None
    out: Tensor = ops.packed_embedding(indices.long(), *factor, weight.dtype)
    return out


def _transposed(weight: FrozenWeight) -> Tensor | None:
    shape, strides, *rest = weight._geometry()
    return weight._viewed(shape[::-1], strides[::-1], *rest) if len(shape) <= 2 else None


# The operators that need no unpacked copy. Each function gives None for a call that it does not take.
SHORT_WAYS: dict[Any, Callable[..., Any]] = {
    _aten.linear.default: lambda x, weight, bias=None: multiply(x, weight, bias, True),
    _aten.mm.default: lambda x, weight: multiply(x, weight, None, False) if x.dim() == 2 else None,
    _aten.addmm.default: lambda bias, x, weight: multiply(x, weight, bias, False) if x.dim() == 2 else None,
    _aten.embedding.default: _look_up,
    _aten.t.default: _transposed,
    _aten.detach.default: lambda weight: weight._viewed(*weight._geometry()),
}

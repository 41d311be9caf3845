"""Every private name of torch's that fusedops relies on. Check this file first against a new torch."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch._functorch import utils as functorch_utils
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack, temporarily_pop_interpreter_stack
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_C: Any = torch._C
F = TypeVar("F", bound=Callable[..., Any])

enable_single_level_autograd_function = functorch_utils.enable_single_level_autograd_function
OpOverload = torch._ops.OpOverload
TRACING_TENSORS = FakeTensor, FunctionalTensor  # these stand for plain tensors while a graph is traced

any_requires_grad: Callable[..., bool] = _C._any_requires_grad
transforms_active: Callable[[], bool] = _C._are_functorch_transforms_active
is_transform_wrapper: Callable[[torch.Tensor], bool] = _C._functorch.is_functorch_wrapped_tensor
unwrap_if_dead: Callable[[torch.Tensor], torch.Tensor] = _C._functorch.unwrap_if_dead
is_zero_tensor: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor
has_dispatch_modes: Callable[[], int] = _C._len_torch_dispatch_stack
demangle: Callable[[str], str] = _C._demangle
is_jit_tracing: Callable[[], bool] = _C._is_tracing
check: Callable[[Any, Callable[[], str]], None] = torch._check

# Inside a kernel, a view must not be tracked as one: autograd would then forbid in-place use of the op's result.
below_autograd = _C._AutoDispatchBelowADInplaceOrView
AFTER_AUTOGRAD = _C._after_ADInplaceOrView_keyset
AFTER_BACKEND_SELECT = _C._dispatch_keyset_full_after(_C.DispatchKey.BackendSelect)
# These two stop short of the key at which an in-place op bumps version counters.
skipping_autograd = _C._AutoDispatchBelowAutograd
FROM_VERSION_BUMP = _C._after_autograd_keyset

_ORDINARY_KEYS = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView).raw_repr()
_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
_NO_DISPATCH_OVERRIDE = torch.Tensor.__torch_dispatch__

autograd_is_skipped: Callable[[], bool] = partial(
    _C._dispatch_tls_is_dispatch_key_excluded, _C.DispatchKey.AutogradFunctionality
)


class SingleLevelFunction(_SingleLevelFunction):
    """An autograd Function that leaves torch.func's levels to the dispatcher."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Making a guard takes as long as using one. A nested use would end the outer one early.
        self.below_autograd = below_autograd()


this_thread = _ThisThread()


def call_with_own_guard(function: Callable[..., Any], *args: Any) -> Any:
    """For code that runs under `this_thread.below_autograd`, and may call another op."""
    outer, this_thread.below_autograd = this_thread.below_autograd, below_autograd()
    try:
        return function(*args)
    finally:
        this_thread.below_autograd = outer


_included_keys = _C._dispatch_tls_local_include_set
_is_any_autocast_enabled = _C._is_any_autocast_enabled
_is_torch_function_mode_enabled = _C._is_torch_function_mode_enabled


def is_intercepted() -> bool:
    """Whether a tracer, mode, transform, dual level or autocast is active."""
    return (
        is_dynamo_compiling()
        or forward_ad._current_level >= 0
        or _included_keys().raw_repr() | _ORDINARY_KEYS != _ORDINARY_KEYS
        or _is_any_autocast_enabled()
        or _is_torch_function_mode_enabled()
    )


def nothing_precedes_autograd(tensors: Iterable[torch.Tensor | None]) -> bool:
    """Whether a call with these tensors would meet nothing on its way, not even a subclass."""
    if is_intercepted():
        return False
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _ORDINARY_TYPES or is_transform_wrapper(tensor)):
            return False
    return True


def has_address(tensor: torch.Tensor) -> bool:
    """Whether it is dense and in real memory, or only stands for a tensor that is."""
    return (
        type(tensor).__torch_dispatch__ is _NO_DISPATCH_OVERRIDE
        and _C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested or is_transform_wrapper(tensor))
    )


def storage_identity(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def without_transforms(tensor: torch.Tensor) -> torch.Tensor:
    while is_transform_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def example_size(size: Any) -> int | None:
    """A size that may be symbolic, as it is in this call. Unlike `int`, this does not specialise a graph to it."""
    value: int | None = size.node.hint if isinstance(size, torch.SymInt) else size
    return value


def depends_on_data(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def discarding_dynamic_sizes() -> AbstractContextManager[Any]:
    """Tracing otherwise insists that each size which depends on data shows in an op's results."""
    shapes = getattr(_C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE), "shape_env", None)
    return shapes.ignore_fresh_unbacked_symbols() if shapes else nullcontext()


def traced_as_constant(function: F) -> F:
    """Dynamo then calls it while tracing, with no graph break, and keeps the result.

    torch.compiler.assume_constant_result sets the same mark, but takes seconds to import Dynamo first.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled_alone(function: F) -> F:
    """Where torch calls it with Dynamo switched on, it runs eagerly, as does all that it calls. Dynamo may inline it.

    torch.compiler.disable would forbid the inlining, cost a call each time, and take seconds to import Dynamo.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def boxed_caller(op: OpOverload) -> Callable[..., Any]:
    """Calls the dispatcher without the search for `__torch_function__`, which takes longer than a small kernel."""
    return partial(_C._dispatch_call_boxed, op._handle)


is_legacy_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_legacy_batchedtensor
remove_legacy_batch: Callable[[torch.Tensor, int, int, int], torch.Tensor] = torch._remove_batch_dim
add_legacy_batch: Callable[[torch.Tensor, int, int], torch.Tensor] = torch._add_batch_dim


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


# It is off inside the forward of an autograd.Function, whatever that does to grad mode.
is_forward_mode_enabled: Callable[[], bool] = torch._C._is_fwd_grad_enabled
forward_mode_enabled: Callable[[], AbstractContextManager[Any]] = partial(forward_ad._set_fwd_grad_enabled, True)
Rewrap = Callable[[torch.Tensor], torch.Tensor]


def is_in_func_jvp() -> bool:
    """Whether the innermost transform is torch.func.jvp."""
    transform = _C._functorch.peek_interpreter_stack()
    return transform is not None and transform.key() == _C._functorch.TransformType.Jvp


# The keys that ordinary code runs without. A transform turns off many more while an op is on its way through it.
_AUTOCAST_KEYS = (
    _C._dispatch_keyset_full_after(_C.DispatchKey.FuncTorchBatched)
    - _C._dispatch_keyset_full_after(_C._parse_dispatch_key("Tracer"))
).remove(_C._parse_dispatch_key("Tracer"))


@contextmanager
def outside_this_transform() -> Iterator[tuple[Rewrap, Rewrap]]:
    """From an Autograd kernel, steps out of the innermost transform. Yields how to unwrap and wrap its tensors."""
    functorch = _C._functorch
    level = functorch.peek_interpreter_stack().level()
    with _C._ForceDispatchKeyGuard(_included_keys(), _AUTOCAST_KEYS), temporarily_pop_interpreter_stack():
        yield (lambda x: functorch._unwrap_for_grad(x, level)), (lambda x: functorch._wrap_for_grad(x, level))


@contextmanager
def new_jvp_level() -> Iterator[Rewrap]:
    """As torch.func.jvp, which in compiled code would open a second dual level. Yields how to unwrap its tensors."""
    level = _C._functorch._jvp_increment_nesting()
    try:
        yield lambda x: _C._functorch._unwrap_for_grad(x, level)
    finally:
        _C._functorch._jvp_decrement_nesting()


def is_in_compiled_autograd() -> bool:
    """In a backward pass: whether it is traced by compiled autograd, or runs at one of its graph breaks."""
    if is_dynamo_compiling():
        return True
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def is_tracing_backward() -> bool:
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FUNCTIONAL) is not None


def seen_by_outer_levels(function: Callable[..., Any]) -> Callable[..., Any]:
    """A Function's forward turns both grad modes off, which would also hide an op from outer transforms."""
    grad_enabled = torch.is_grad_enabled()

    def run(*args: Any) -> Any:
        with torch.set_grad_enabled(grad_enabled), forward_ad._set_fwd_grad_enabled(True):
            return function(*args)

    return run


def without_key(key: str) -> Callable[[], Any]:
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return lambda: _C._ExcludeDispatchKeyGuard(keys)


def is_defined(qualified_name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(qualified_name))


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def view_can_be_rebased(view: torch.Tensor) -> bool:
    """Whether autograd lets it be modified in place."""
    return bool(_C._autograd._get_creation_meta(view) == _C._autograd.CreationMeta.DEFAULT)


def flop_counters(op: OpOverload) -> list[Callable[..., Any]]:
    """For each active FlopCounterMode with a formula for `op`, a function that counts (result, args, kwargs)."""
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    found: list[Any] = [counter for counter in counters if op.overloadpacket in getattr(counter, "flop_registry", ())]
    return [partial(counter._count_flops, op.overloadpacket) for counter in found]


def is_recording_a_program() -> bool:
    """Whether a graph is being made that may be saved, as one of torch.compile's is not."""
    if is_dynamo_compiling():
        return False
    if is_jit_tracing():
        return True
    proxy = _C._TorchDispatchModeKey.PROXY
    if _C._get_dispatch_mode(proxy) is None and torch._ops._get_dispatch_mode_pre_dispatch(proxy) is None:
        return False
    # AOTInductor takes over the id of a strict export.
    inductor = sys.modules.get("torch._inductor.virtualized")
    ahead_of_time = inductor is not None and inductor.V.aot_compilation is True
    return ahead_of_time or torch._guards.CompileContext.current_compile_id() is None


def is_tracing() -> bool:
    """Whether a compiler is at work. torch 2.11's `is_compiling` is false in kernels that Dynamo runs on fakes."""
    return torch._guards.TracingContext.try_get() is not None


def salt_compile_cache(qualified_name: str, version: str) -> None:
    """Put `version` into the key of torch.compile's disk cache, for graphs that do not spell it out."""
    config: Any = sys.modules.get("torch._inductor.config")
    if config:
        config.unsafe_marked_cacheable_functions = {**config.unsafe_marked_cacheable_functions, qualified_name: version}


def drop_compiled_code() -> None:
    """Compiled functions are traced again on their next call. torch.compiler.reset would also end live CUDA graphs."""
    if dynamo := sys.modules.get("torch._dynamo"):
        dynamo.reset_code_caches()


def traced_origin(tensor: torch.Tensor) -> str:
    """Under TorchScript's tracer: the name of the op that made it."""
    return str(_C._get_value_trace(tensor).node().kind())


def onnx_squeeze(graph: Any, value: Any, axes: list[int]) -> Any:
    """For the TorchScript exporter. The axes are an attribute or an input, depending on the opset."""
    return torch.onnx.symbolic_helper._squeeze_helper(graph, value, axes)


def graph_is_retained() -> bool:
    """In a backward pass: whether it may run again, with the same saved tensors."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def saved_tensors_are_hooked() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


def rows_of(x: torch.Tensor) -> torch.Tensor:
    """The rows of a nested tensor, as a matrix. Any other tensor is returned as it is."""
    return x.contiguous().values()[: x.numel()].view(-1, x.size(-1)) if x.is_nested else x


def nested_like(x: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """A view of `rows` as a nested tensor, which has the sizes of `x` but for the last."""
    sizes = x._nested_tensor_size().clone()
    sizes[:, -1] = rows.shape[-1]
    strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(rows.flatten(), sizes, strides, offsets)


# What a frozen weight needs.

no_torch_function: Any = _C._disabled_torch_function_impl
without_dispatch_modes = _disable_current_modes


def without_memory(cls: type, shape: Any, strides: Any, offset: int, size: int, message: str, **options: Any) -> Any:
    """A wrapper subclass that stands for a storage of `size` bytes, and whose null pointer C++ code cannot follow."""
    if hasattr(_C, "_set_storage_data_ptr_access_error_msg"):
        tensor: torch.Tensor = make_wrapper_subclass(cls, shape, strides, offset, storage_size=size, **options)
        _C._set_storage_data_ptr_access_error_msg(storage_identity(tensor), message)
        return tensor
    # torch 2.13 stops only writers. Growing the storage moves it to the meta device, where no CPU tensor can view it.
    tensor = make_wrapper_subclass(cls, shape, strides, offset, storage_size=0, **options)
    tensor.untyped_storage().resize_(size)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def hook_set_data(hook: Callable[[torch.Tensor, torch.Tensor], None]) -> torch.library.Library:
    """While the result lives, `target.data = source` calls `hook(target, source)` if either is a wrapper subclass.

    torch tells the source nothing of the assignment, but asks the dispatcher whether the two are compatible.
    """
    op, key = torch.ops.aten._has_compatible_shallow_copy_type.default, _C.DispatchKey.PythonTLSSnapshot

    def kernel(keys: Any, target: torch.Tensor, source: torch.Tensor) -> Any:
        hook(target, source)
        return usual.call_boxed(keys, target, source)

    usual, library = torch.library.get_kernel(op, key), torch.library.Library("aten", "IMPL")
    library.impl(op, kernel, key.name, with_keyset=True)
    return library


# Gives a wrapper subclass the storage and the strides of a dense tensor.
lend_storage: Callable[[torch.Tensor, torch.Tensor], None] = torch._functionalize_unsafe_set


def with_version_counter_of(wrapper: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
    """A plain tensor of `dense`'s memory, whose writes autograd counts as the wrapper subclass's too."""
    if wrapper.is_inference():
        return dense
    with _C._DisableTorchDispatch():
        alias = wrapper.detach()
        alias.data = dense
    return alias


def count_holders(storage: torch.UntypedStorage) -> tuple[int, int]:
    """Its tensors, and the references to its one Python object, each plus a constant."""
    return _C._storage_Use_Count(storage._cdata), sys.getrefcount(storage)


def run_composite(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """Runs torch's definition of `op` in terms of other operators. NotImplemented if it has none, or a CPU kernel."""
    composite, has_kernel = _C.DispatchKey.CompositeImplicitAutograd, _C._dispatch_has_kernel_for_dispatch_key
    if not _C._dispatch_has_kernel(op.name()) or not has_kernel(op.name(), composite) or has_kernel(op.name(), "CPU"):
        return NotImplemented
    return op._op_dk(composite, *args, **kwargs)


def written_arguments(op: OpOverload, args: Any, kwargs: Any) -> list[Any]:
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    return [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def swap_tensors(one: torch.Tensor, other: torch.Tensor) -> None:
    """As torch.utils.swap_tensors, which refuses a tensor that a graph, a view or a weak reference still holds."""
    _C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = other.__class__, one.__class__
    one.__dict__, other.__dict__ = other.__dict__, one.__dict__
    if torch.__version__ < "2.13":  # whose compiled code does not check a parameter that is still the same object
        drop_compiled_code()


# What `patch` needs: the stack of function modes, checkpointing's regions, and the state of Dynamo.

count_function_modes: Callable[[], int] = _C._len_torch_function_stack
function_mode_at: Callable[[int], Any] = _C._get_function_stack_at
push_function_mode: Callable[[Any], None] = _C._push_on_torch_function_stack
pop_function_mode: Callable[[], Any] = _C._pop_torch_function_stack
without_torch_function = _C.DisableTorchFunction
without_subclass_functions = _C.DisableTorchFunctionSubclass
dispatch_modes = _get_current_dispatch_mode_stack
tree_flatten_with_path, tree_leaves = _pytree.tree_flatten_with_path, _pytree.tree_leaves
tree_map, tree_map_only = _pytree.tree_map, _pytree.tree_map_only
TensorBase = _C.TensorBase
OPERATOR_TYPES = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
NATIVE_NAMESPACES = (_C._VariableFunctions, _C._nn)
ENCODER_FAST_PATH = torch.ops.aten._transformer_encoder_layer_fwd.default
ATTENTION_FAST_PATH = torch.ops.aten._native_multi_head_attention.default
attention_backend: Callable[..., int] = torch._fused_sdp_choice
make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
# Not None between two graphs of torch.compile, where Dynamo takes up each function that is called.
dynamo_frame_hook: Callable[[], Any] = _C._dynamo.eval_frame.get_eval_frame_callback
saved_tensor_hooks: Callable[[], Any] = partial(_C._autograd._top_saved_tensors_default_hooks, False)


def is_device_mode(mode: Any) -> bool:
    """The mode behind `torch.device` and `torch.set_default_device`, which insists on the lowest place in the stack."""
    return isinstance(mode, DeviceContext)


def native_function(name: str) -> Any:
    """torch's own, even if a wrapper has taken its public name."""
    return getattr(_C._nn, name, None) or getattr(_C._VariableFunctions, name)


def dispatch_state() -> Callable[[], AbstractContextManager[None]]:
    """Returns a way back to where this is called: out of any transform, inference mode or kernel entered since."""
    keys = _included_keys(), _C._dispatch_tls_local_exclude_set()

    @contextmanager
    def restored() -> Iterator[None]:
        with temporarily_clear_interpreter_stack(), torch.inference_mode(False), _C._ForceDispatchKeyGuard(*keys):
            yield

    return restored


def is_in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def has_hooks(module: Any) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_hooks() -> bool:
    modules = torch.nn.modules.module
    return bool(
        modules._global_forward_hooks
        or modules._global_forward_pre_hooks
        or modules._global_backward_hooks
        or modules._global_backward_pre_hooks
    )


def checkpoint_region(pack_hook: Any) -> tuple[Any, bool]:
    """From a hook of non-reentrant checkpointing: the object that both runs share, and whether this is the first.

    The first run's hook has that object in its closure, and the second's a weak reference to it.
    """
    for cell in inspect.unwrap(pack_hook).__closure__ or ():
        held = cell.cell_contents
        region = held() if isinstance(held, weakref.ref) else held
        if type(region).__name__ == "_CheckpointFrame":
            return region, region is held
    return None, False


@traced_as_constant
def dynamo_forbids_breaks() -> bool:
    """Under `torch.compile(fullgraph=True)`, or a strict export."""
    return bool(sys.modules["torch._dynamo.symbolic_convert"].InstructionTranslator.current_tx().one_graph)

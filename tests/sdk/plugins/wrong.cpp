// Wrong declarations. test_declarations.py loads each op alone, and expects the error that its comment gives.
// clang-format off
#include "numbers.h"

Tensor with_float(const Tensor& x, float) { return x; }
Tensor with_pointer(const Tensor& x, const char*) { return x; }
std::tuple<Tensor, Tensor> pair(const Tensor& x) { return {x, x}; }
#define UNARY(name) FUSEDOPS_OP(name).Inputs({"x"}).Outputs({"out"})
#define UNARY_GRAD(name) FUSEDOPS_GRAD_OP(name).Inputs({"x", Grad("out")}).Outputs({Grad("x")})

UNARY(right).Cpu<cube>();

UNARY(unknown_type).Attrs({"a: long"});  // unknown type 'long'; the types are bool, int, int64_t, float, double, std::string, std::vector<int>
UNARY(bad_default).Attrs({"a: bool = 2"});  // bad default '2': bool takes true or false
UNARY(bad_dtype_default).Attrs({"a: ScalarType = float"});  // bad default 'float': ScalarType takes one of bool, uint8
UNARY(endless_optional).Attrs({"a: std::optional<double> = inf"});  // takes only what torch's schemas can spell
UNARY(required_default).Attrs({Required("a: int = 2")});  // `a` is Required, so it can have no default
UNARY(required_optional).Attrs({Required("a: std::optional<int>")});  // cannot be std::optional
UNARY(dtype_as_name).Attrs({"acc: ScalarType"});  // `acc` has the name of a dtype
UNARY(not_optional).Attrs({"a: std::optional<float>"}).Cpu<with_float>();  // takes `a` as float. Expected Tensor (const Tensor& x, const std::optional<float>& a)
UNARY(not_strided).KeepChannelsLast();  // needs the first input, `x`, to be one Strided tensor
FUSEDOPS_OP(required_input).Inputs({Required("x")}).Outputs({"out"});  // `x` is marked Required, which is for attributes
FUSEDOPS_OP(typed_input).Inputs({"x: a"}).Outputs({"out"}).Attrs({"a: ScalarType"});  // unknown dtype 'a'
FUSEDOPS_OP(typed_by_int).Inputs({"x"}).Outputs({"out: a"}).Attrs({"a: int"});  // for an output the name of a ScalarType attribute
FUSEDOPS_OP(typed_in_place).Inputs({"x"}).Outputs({"out: a"}).Attrs({"a: ScalarType"}).Inplace({{"x", "out"}});  // `out` is in place, so its dtype cannot be `a`
UNARY(duplicate_name).Attrs({"x: int"});  // duplicate name `x`
UNARY(reserved_name).Attrs({"needs: int"});  // 'needs' is reserved; the reserved names are
UNARY(keyword).Attrs({"lambda: float"});  // 'lambda' is reserved
UNARY(gradient_name).Attrs({"grad_out: int"});  // reserved for the gradient of `out`
UNARY(path);  // the op name 'path' is reserved
UNARY(bad_policy).Autocast("half");  // one of lower, float32, got half
UNARY(bad_in_place).Inplace({{"y", "out"}});  // names `y`, but the inputs are x
UNARY(no_batch).Batched();  // needs an input whose shape starts with `...`
UNARY(too_many_parameters).Cpu<with_float>();  // takes 2 parameters, not 1. Expected Tensor (const Tensor& x)
UNARY(other_attribute_type).Attrs({"a: double"}).Cpu<with_float>();  // takes `a` as float. Expected Tensor (const Tensor& x, double a)
UNARY(unsupported_type).Attrs({"a: std::string"}).Cpu<with_pointer>();  // takes `a` as an unsupported type
UNARY(other_result).Cpu<pair>();  // returns std::tuple<Tensor, Tensor>
UNARY(const_in_place).Inplace({{"x", "out"}}).Cpu<cube>();  // Expected void (Tensor& x)
UNARY(two_kernels).Cpu<cube>().Cpu<cube>();  // duplicate cpu kernel
UNARY(no_kernel);  // it has no kernel: attach one with .Cpu<function>()
UNARY(no_grad_kernel).Cpu<cube>();
UNARY_GRAD(no_grad_kernel);  // FUSEDOPS_GRAD_OP(no_grad_kernel): it has no kernel
#define TEN(a) a "0", a "1", a "2", a "3", a "4", a "5", a "6", a "7", a "8", a "9"
#define SIXTY TEN("a"), TEN("b"), TEN("c"), TEN("d"), TEN("e"), TEN("f")
FUSEDOPS_OP(too_wide).Inputs({SIXTY, "x", "y"}).Outputs({"out"}).Attrs({"z: int"});  // at most 62 inputs and attributes, got 63: torch allows an op 64
FUSEDOPS_OP(too_wide_a_list).Inputs({SIXTY, "x", Optional(Vec("y"))}).Outputs({"out"});  // at most 62 inputs and attributes, got 63
FUSEDOPS_OP(too_wide_a_grad).Inputs({SIXTY, "x"}).Outputs({"out"});
FUSEDOPS_GRAD_OP(too_wide_a_grad).Inputs({SIXTY, "x", Grad("out")}).Outputs({Grad("x")});  // at most 61 inputs and attributes, got 62
FUSEDOPS_OP(no_output).Inputs({"x"});  // at least one output
FUSEDOPS_OP(only_a_kernel).Cpu<cube>();  // no statement gives its Inputs and Outputs
FUSEDOPS_OP(bad_dtype).Inputs({"x: float[N]"}).Outputs({"out"});  // unknown dtype 'float'; the dtypes are bool, uint8
FUSEDOPS_OP(bad_shape).Inputs({"x: [N / 2]"}).Outputs({"out"});  // in the shape '[N / 2]'
FUSEDOPS_OP(real_dimension).Inputs({"x: [a]"}).Outputs({"out"}).Attrs({"a: float"});  // which is not int or int64_t
FUSEDOPS_OP(saved_input).Inputs({Saved("x")}).Outputs({"out"});  // Saved, which is for outputs
FUSEDOPS_OP(unbound_ellipsis).Inputs({"x"}).Outputs({"out: [...]"});  // no input has one
UNARY_GRAD(no_forward);  // there is no FUSEDOPS_OP(no_forward)
UNARY(twice);
UNARY(twice);  // duplicate declaration; the first is at
UNARY(unknown_input);
FUSEDOPS_GRAD_OP(unknown_input).Inputs({Grad("y")}).Outputs({Grad("x")});  // unknown input `Grad(y)`; the valid inputs are x, out, Grad(out)
UNARY(unknown_output);
FUSEDOPS_GRAD_OP(unknown_output).Inputs({Grad("out")}).Outputs({"x"});  // the valid outputs are Grad(x)
UNARY(unknown_attribute).Attrs({"a: int"});
UNARY_GRAD(unknown_attribute).Attrs({"b: int"});  // unknown attribute `b`; unknown_attribute has a
UNARY(retyped_attribute).Attrs({"a: int"});
UNARY_GRAD(retyped_attribute).Attrs({"a: float"});  // `a` is float here but int
UNARY(no_upstream);
FUSEDOPS_GRAD_OP(no_upstream).Inputs({"x"}).Outputs({Grad("x")});  // reads no upstream gradient; name one of Grad(out)
UNARY(other_marker);
FUSEDOPS_GRAD_OP(other_marker).Inputs({Vec("x"), Grad("out")}).Outputs({Grad("x")});  // `x` is marked Vec
UNARY(skipped_order);
FUSEDOPS_DOUBLE_GRAD_OP(skipped_order).Inputs({Grad(Grad("x"))}).Outputs({Grad("x")});  // there is no FUSEDOPS_GRAD_OP(skipped_order)
FUSEDOPS_OP(through_saved).Inputs({"x"}).Outputs({"out", Saved("slope")});
FUSEDOPS_GRAD_OP(through_saved).Inputs({"slope", Grad("out")}).Outputs({Grad("x")});
FUSEDOPS_DOUBLE_GRAD_OP(through_saved).Inputs({Grad(Grad("x"))}).Outputs({Grad(Grad("out"))});  // reads the Saved output slope

// Each line ends in a part of the error that it must get.
#include <fusedops/elementwise.h>

using fusedops::Final, fusedops::Grad, fusedops::Initial, fusedops::Optional, fusedops::Vec;

FUSEDOPS_FUNCTION(f, auto a, auto b) { return a * b; }

// clang-format off
FUSEDOPS_OP(few_inputs).Inputs({"x"}).Outputs({"y"}).Map<f>();  // write FUSEDOPS_FUNCTION(f, auto x)
FUSEDOPS_OP(swapped).Inputs({"b", "a"}).Outputs({"y"}).Map<f>();  // write FUSEDOPS_FUNCTION(f, auto b, auto a)
FUSEDOPS_OP(attribute).Inputs({"a"}).Outputs({"y"}).Attrs({"b: double"}).Map<f>();  // (f, auto a, double b)
FUSEDOPS_OP(two_outputs).Inputs({"a", "b"}).Outputs({"y", "z"}).Map<f>();  // write return std::tuple(y, z);
FUSEDOPS_OP(half_shaped).Inputs({"a: [N]", "b"}).Outputs({"y"}).Map<f>();  // `a` has a shape and `b` has none
FUSEDOPS_OP(hidden_sum).Inputs({"a: [I]", "b: [J]"}).Outputs({"y"}).Map<f>();  // `y` needs a shape
FUSEDOPS_OP(diagonal).Inputs({"a: [N, N]", "b: [N]"}).Outputs({"y"}).Map<f>();  // a name of its own
FUSEDOPS_OP(new_size).Inputs({"a: [N]", "b: [N]"}).Outputs({"y: [M]"}).Map<f>();  // which no required input has
FUSEDOPS_OP(list).Inputs({"a", Vec("b")}).Outputs({"y"}).Map<f>();  // `b` has a marker
FUSEDOPS_OP(in_place).Inputs({"a", "b"}).Outputs({"y"}).Inplace({{"a", "y"}}).Map<f>();  // cannot be in place
FUSEDOPS_OP(reversed).Inputs({"a", "b"}).Outputs({"y"}).Reversed().Map<f>();  // are for an op with .Scan
FUSEDOPS_OP(no_state).Inputs({"a: [T, N]", "b: [N]"}).Outputs({"y"}).Scan<f>("T");  // add .States({"h: [N]"})
FUSEDOPS_OP(no_time).Inputs({"b: [T]"}).States({"a: []"}).Outputs({Final("a")}).Scan<f>("t");  // runs along 't'
FUSEDOPS_OP(bare_state).Inputs({"b: [T, N]"}).States({"a"}).Outputs({"y"}).Scan<f>("T");  // write "a: [N]"
FUSEDOPS_OP(rnn).Inputs({"x: [T, H]", "w: [H, G]"}).States({"h: [H]"}).Outputs({"y: [T, H]"}).Scan<f>("T");  // `h` lacks the size G of `w`, but a step cannot sum into its state
FUSEDOPS_OP(square_rnn).Inputs({"x: [T, H]", "w: [H, H]"}).States({"h: [H]"}).Outputs({"y"}).Scan<f>("T");  // a step cannot sum into its state
FUSEDOPS_OP(lower_case).Inputs({"a: [..., C]", "b: [c]"}).Outputs({"y: [..., C]"}).Map<f>();  // C of `a` and c of `b` differ only in case
FUSEDOPS_OP(state_case).Inputs({"b: [T, Ch]"}).States({"a: [CH]"}).Outputs({"y"}).Scan<f>("T");  // differ only in case
FUSEDOPS_OP(lost_state).Inputs({"b: [T]"}).States({"a: []"}).Outputs({"y"}).Scan<f>("T");  // std::tuple(next_a, y)
FUSEDOPS_OP(typo).Inputs({"b: [T]"}).States({"a: []"}).Outputs({Final("h")}).Scan<f>("T");  // `h` is not a state
// clang-format on

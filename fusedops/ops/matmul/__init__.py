"""Matrix products on our GEMM. The drop-ins with torch's signatures are in `ops/linear`."""

from torch import Tensor

from fusedops.ops._builtin import builtin
from fusedops.ops.matmul import formula

ops = builtin("matmul")
ops.matmul.set_formula(formula.matmul)
ops.live_rows_matmul.set_formula(formula.matmul)


@ops.matmul.set_grad
def _gradients(input: Tensor, other: Tensor, grad_out: Tensor, needs: tuple[bool, ...]) -> tuple[Tensor | None, ...]:
    return ops.matmul(grad_out, other.mT) if needs[0] else None, ops.matmul(input.mT, grad_out) if needs[1] else None

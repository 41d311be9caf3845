"""The loss of distillation: the KL divergence of a student's logits from a teacher's, for each row."""

from torch import Tensor

import fusedops


@fusedops.fuse("student: [N, V], teacher: [N, V] -> [N]")
def kl_divergence(student: Tensor, teacher: Tensor, *, temperature: float = 1.0) -> Tensor:
    log_q = (student / temperature).log_softmax(-1)
    log_p = (teacher / temperature).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)

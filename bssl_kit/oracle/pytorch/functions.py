"""PyTorch's functions, by what they mean in a model, and one call of one."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from bssl_kit.oracle.pytorch.marks import Marks, merged
from bssl_kit.oracle.pytorch.operations import words

NORMAL = words("randn randn_like normal")
RANDOM = NORMAL | words("rand rand_like uniform exponential bernoulli multinomial gumbel_softmax")
LINEAR_MAPS = words(
    "linear bilinear matmul rmatmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d"
    " conv_transpose1d conv_transpose2d conv_transpose3d"
)
LOOKUPS = words("embedding getitem index_select")
LAYERS = LINEAR_MAPS | LOOKUPS
LAYERS |= words(
    "lstm gru batch_norm layer_norm group_norm instance_norm rms_norm multi_head_attention_forward"
)
JOINS = words("cat concat concatenate hstack column_stack")
SUMS = words("add radd iadd sub rsub isub subtract addcmul")
PRODUCTS = words("mul rmul imul multiply div truediv")
SQUARED_ERRORS = SUMS | words("mse_loss gaussian_nll_loss l1_loss smooth_l1_loss huber_loss")
BERNOULLIS = words("binary_cross_entropy binary_cross_entropy_with_logits")
CROSS_ENTROPIES = BERNOULLIS | words("where xlogy")
SIGMOIDS = words("sigmoid log_sigmoid expit special_expit")
SOFTMAXES = words("softmax log_softmax cross_entropy logsumexp")
CLAMPS = words("clamp clip clamp_min clamp_max maximum max relu hardtanh threshold")
PADDINGS = words("add radd clamp clip clamp_min")
READ_ONLY_THE_FIRST = words("to type_as expand_as view_as reshape_as")
READ_NO_VALUE = words(
    "shape size dim ndim numel len dtype device requires_grad is_leaf is_cuda is_sparse is_nested"
    " is_floating_point is_complex layout grad grad_fn hash"
)
SUMMARIES = words("sum mean")
NOTED = words("lgamma gammaln special_gammaln")


@dataclass
class Call:
    """One function that the loss calls."""

    name: str
    args: Any
    kwargs: dict[str, Any]
    is_in_place: bool
    operands: list[Tensor]
    marks: list[Marks]

    @cached_property
    def joint(self) -> Marks:
        """Of all its operands."""
        return merged(self.marks)

    @property
    def is_layer_function(self) -> bool:
        """Weights meet an input, in a function such as linear."""
        are_weights = [marks.is_weights for marks in self.marks]
        return self.name in LAYERS and any(are_weights) and not all(are_weights)

    def pairs(self) -> list[tuple[Tensor, Marks]]:
        return list(zip(self.operands, self.marks, strict=True))

    def substitute(self, old: Tensor, new: Tensor) -> None:
        def changed(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(changed(item) for item in value)
            return new if value is old else value

        self.args = changed(self.args)
        self.kwargs = {name: changed(value) for name, value in self.kwargs.items()}


def name_of(func: Any) -> str:
    """A property such as .data arrives as the __get__ of its descriptor."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name

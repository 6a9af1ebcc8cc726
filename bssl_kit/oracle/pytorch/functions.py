"""PyTorch's functions, by what they mean in a model, and one call of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.marks import Marks, merged
from bssl_kit.oracle.pytorch.operations import callers, words

NORMAL = words("randn randn_like normal")
RANDOM = NORMAL | words("rand rand_like uniform exponential bernoulli multinomial gumbel_softmax")
RANDOM |= words("standard_gamma sample_dirichlet")
LINEAR_MAPS = words(
    "linear bilinear matmul rmatmul mm bmm addmm baddbmm einsum conv1d conv2d conv3d"
    " conv_transpose1d conv_transpose2d conv_transpose3d"
)
LOOKUPS = words("embedding getitem index_select")
LAYERS = LINEAR_MAPS | LOOKUPS | words("layer_norm rms_norm multi_head_attention_forward")
LAYERS |= words("lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
CHANNEL_NORMS = words("batch_norm group_norm instance_norm")
LAYERS |= CHANNEL_NORMS
JOINS = words("cat concat concatenate hstack column_stack")
SUMS = words("add radd iadd sub rsub isub subtract addcmul")
PRODUCTS = words("mul rmul imul multiply div truediv")
SQUARED_ERRORS = SUMS | words("mse_loss gaussian_nll_loss l1_loss smooth_l1_loss huber_loss")
BERNOULLIS = words("binary_cross_entropy binary_cross_entropy_with_logits")
CROSS_ENTROPIES = BERNOULLIS | words("where xlogy")
SIGMOIDS = words("sigmoid log_sigmoid expit special_expit")
SOFTMAXES = words("softmax log_softmax cross_entropy logsumexp")
KINKS = words("abs clamp clip clamp_min clamp_max maximum max relu hardtanh threshold")
PADDINGS = words("add radd clamp clip clamp_min")
READ_ONLY_THE_FIRST = words("to type_as expand_as view_as reshape_as")
READ_NO_VALUE = words(
    "shape size dim ndim numel len dtype device requires_grad is_leaf is_cuda is_sparse is_nested"
    " is_floating_point is_complex layout grad grad_fn hash"
)
SUMMARIES = words("sum mean")
LOG_GAMMAS = words("lgamma gammaln special_gammaln")
SPECIAL = words("erf erfc special_erf special_erfc special_ndtr special_log_ndtr digamma")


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
        self.args, self.kwargs = mapped(lambda a: new if a is old else a, (self.args, self.kwargs))


def mapped(change: Callable[[Any], Any], nest: Any) -> Any:
    if type(nest) in (list, tuple):
        return type(nest)(mapped(change, item) for item in nest)
    if type(nest) is dict:
        return {name: mapped(change, item) for name, item in nest.items()}
    return change(nest)


def without_checkpoints() -> AbstractContextManager:
    """Inside a checkpoint, keep what backward needs, which would else be computed again, unseen."""
    frames = [f for f in callers() if f.f_globals.get("__name__") == "torch.utils.checkpoint"]
    if not frames:
        return nullcontext()
    if any(frame.f_code.co_name == "forward" for frame in frames):
        raise CannotFollow("it has a reentrant checkpoint. Pass use_reentrant=False")
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)


def name_of(func: Any) -> str:
    """A property such as .data arrives as the __get__ of its descriptor."""
    name = getattr(func, "__name__", "")
    return getattr(func.__self__, "__name__", name) if name == "__get__" else name

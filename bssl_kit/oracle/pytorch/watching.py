"""Follow one call of a loss, function by function, and note where z, x and the classes enter.

Each layer's output is replaced by an equal tensor with no history. One pass back from the loss then
gives its gradient at the layers that it reads directly, which by the chain rule settles the
gradient of every parameter before them, as long as nothing between two layers is detached.
"""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bssl_kit.oracle.pytorch import CannotFollow
from bssl_kit.oracle.pytorch.data import Data
from bssl_kit.oracle.pytorch.functions import (
    BERNOULLIS,
    CLAMPS,
    CROSS_ENTROPIES,
    LAYERS,
    NORMAL,
    NOTED,
    PADDINGS,
    PRODUCTS,
    RANDOM,
    READ_NO_VALUE,
    READ_ONLY_THE_FIRST,
    SIGMOIDS,
    SOFTMAXES,
    SQUARED_ERRORS,
    SUMMARIES,
    SUMS,
    Call,
    name_of,
)
from bssl_kit.oracle.pytorch.inputs import Inputs
from bssl_kit.oracle.pytorch.marks import UNMARKED, Draw, Kink, Marks, Noise, Reconstruction, Source
from bssl_kit.oracle.pytorch.operations import Tracer, tensors_in, users_line
from bssl_kit.oracle.pytorch.tags import DRAW, LOST, ROW, only, span, tagged

RESCALED, MASKED, UNSEEN = "z is rescaled", "z is masked", "computed out of sight"
LARGEST_PADDING = 1e-4


def address(tensor: Tensor) -> int:
    """Marks go with the memory, so that they outlive views, .data and Variable(...)."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):
        kind = "a sparse tensor" if tensor.layout != torch.strided else "vmap, or another transform"
        raise CannotFollow(f"it uses {kind}, at {users_line()}. Check a plain version") from None


def require_eager() -> None:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    if frame:
        raise CannotFollow("it runs under torch.compile. Check the model before you compile it")


class Watcher(TorchFunctionMode):
    def __init__(self, data: Data) -> None:
        super().__init__()
        self.data, self.tracer = data, Tracer()
        self.tags = self.tracer.tags
        self.inputs = Inputs(data, self.tags)
        self.marked: dict[int, tuple[Tensor, Marks]] = {}  # holding a tensor reserves its address
        self.history: list[tuple[Tensor, Marks]] = []  # all that the model computed, in order
        self.sources: list[Source] = []
        self.draws: list[Draw] = []  # of z and of weights
        self.drawn: set[int] = set()  # the addresses of drawn weights
        self.reconstructions: list[Reconstruction] = []
        self.paddings: set[float] = set()  # added before a log
        self.draws_without_gradient = False

    def marks_of(self, tensor: Tensor) -> Marks:
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        if is_parameter and address(tensor) not in self.marked:
            self.sources.append(Source(tensor, is_trained=tensor.requires_grad))
            self.mark(tensor, Marks(sources=frozenset(self.sources[-1:])))
        _, marks = self.marked.get(address(tensor), (None, UNMARKED))
        if marks is UNMARKED and tensor.grad_fn is not None:
            return Marks(notes=frozenset([UNSEEN]))
        if marks.has_gradient and tensor.grad_fn is None and not is_parameter:
            return replace(marks, detached=marks.cut_off())
        if not marks.has_gradient and tensor.grad_fn is not None and marks.detached:
            return replace(marks, detached=frozenset())  # a Function with a backward of its own
        return marks

    def mark(self, tensor: Tensor, marks: Marks) -> None:
        marks = replace(marks, has_gradient=tensor.requires_grad)
        self.marked[address(tensor)] = tensor, marks
        self.history.append((tensor, marks))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, name_of(func)
        name = full_name.strip("_")
        if name in READ_NO_VALUE:
            return func(*args, **kwargs)
        if name == "backward":
            raise CannotFollow(
                f"it calls backward(), at {users_line()}. Return the loss before that"
            )
        is_in_place = full_name == f"{name}_" or name in ("iadd", "isub", "imul", "setitem")
        operands = tensors_in([args, list(kwargs.values())])
        if name in READ_ONLY_THE_FIRST:
            operands = operands[:1]
        elif name.endswith("_like") or name.startswith("new") or (name in RANDOM and is_in_place):
            operands = []  # these take only a shape from their argument
        call = Call(name, args, kwargs, is_in_place, operands, [*map(self.marks_of, operands)])
        return self.run_with_tags(func, call)

    def run_with_tags(self, func: Any, call: Call) -> Any:
        self.inputs.tag_x(call)
        with self.tracer:
            self.inputs.tag_inputs(call)
            return self.run(func, call)

    def run(self, func: Any, call: Call) -> Any:
        now = call.joint
        if reconstruction := self.reconstruction(call):
            now = replace(now, reconstructions=now.reconstructions | {reconstruction})
        elif call.name in SUMS | PRODUCTS and (noise := self.noise_among(call)) is not None:
            now = replace(now, pending=now.pending | {self.start_draw(noise, call)})
        elif self.is_layer(call, now):
            require_eager()
            with torch.no_grad():
                outputs = func(*call.args, **call.kwargs)
            return self.cut(outputs, call, now)
        now = self.before(call, now)

        result = func(*call.args, **call.kwargs)
        if call.name in RANDOM:
            self.draws_without_gradient |= call.name == "normal" and now.has_layer
            now = replace(now, noise=now.noise | {Noise(call.name, result.detach().clone())})
        if (
            call.name in SUMS
            and now.pending
            and any(m.sources and not m.pending for m in call.marks)
        ):
            now = self.finish_draws(result, now)
        if call.name in SUMMARIES and not now.sources:
            self.inputs.tag_summary(call.operands[0], result)
        if self.is_kink(call, result, now):
            now = replace(now, kinks=now.kinks | {Kink(call.operands[0])})
        self.after(call.args[0] if call.is_in_place and call.args else result, call, now)
        return result

    # ---- Marks ----

    def before(self, call: Call, now: Marks) -> Marks:
        """Keep what an activation or a logarithm is given, since it may work in place."""
        name, operands = call.name, call.operands
        if name in NOTED:
            return replace(now, notes=now.notes | {name})
        if not now.has_layer:
            return now
        if name in SIGMOIDS and now.logits is None:
            return replace(now, logits=operands[0].clone())
        if name in SOFTMAXES and len(call.marks[0].sources) == 1:
            (source,) = call.marks[0].sources
            if not source.has_softmax and self.is_in_order(operands[0], source.leaf):
                source.class_logits = operands[0].clone()
            source.has_softmax = True
        if name in SUMS | PRODUCTS and now.is_z:
            is_masked = any(len(t.unique()) == 2 for t, m in call.pairs() if not m.sources)
            now = replace(now, notes=now.notes | {MASKED if is_masked else RESCALED})
        if name in PADDINGS:
            numbers = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, float)]
            return replace(now, padding=next((a for a in numbers if 0 < a <= LARGEST_PADDING), 0))
        if name == "log" and call.marks[0].padding:
            self.paddings.add(call.marks[0].padding)
        return now

    def is_in_order(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether the two have one shape, and each entry belongs to the same row in both."""
        rows = (span(self.tags.read(t), ROW).high for t in (tensor, other))
        return tensor.shape == other.shape and bool(np.all(np.equal(*rows)))

    @staticmethod
    def is_kink(call: Call, result: Any, now: Marks) -> bool:
        is_of_one_tensor = sum(bool(m.sources) for m in call.marks) == 1
        if call.name not in CLAMPS | {"abs"} or not is_of_one_tensor or not now.has_layer:
            return False
        return isinstance(result, Tensor) and not now.padding and not now.reconstructions

    def after(self, result: Any, call: Call, now: Marks) -> None:
        if not (
            now.sources or now.noise or now.notes or any(t.requires_grad for t in call.operands)
        ):
            return
        was_compared = any(m.reconstructions for m in call.marks)
        for tensor in tensors_in(result):
            is_view = any(address(tensor) == address(operand) for operand in call.operands)
            _, old = self.marked.get(address(tensor), (None, UNMARKED))
            is_behind_autograd = old.has_gradient and not tensor.requires_grad  # as .data.clamp_()
            if is_view and (not call.is_in_place or is_behind_autograd):
                self.history.append((tensor, self.marks_of(tensor)))
                continue
            marks = now
            if not tensor.is_floating_point():  # it has no gradient to lose
                picks = now.picks | now.sources if tensor.dtype == torch.long else now.picks
                marks = replace(now, detached=frozenset(), picks=picks)
            elif not tensor.requires_grad and any(t.requires_grad for t in call.operands):
                marks = replace(now, detached=now.cut_off())
            self.mark(tensor, marks)
            for reconstruction in now.reconstructions:
                if tensor.numel() == reconstruction.target.numel():
                    others = [m for m in call.marks if not m.reconstructions and was_compared]
                    reconstruction.companions.update(*(m.sources for m in others))

    # ---- Layers ----

    def is_layer(self, call: Call, now: Marks) -> bool:
        """Weights meet an input: in a layer's own function, or as a bias added by hand."""
        if call.is_in_place:
            return False
        if call.name in LAYERS:
            return call.is_layer_function
        if call.name != "add" or not now.has_layer or now.reconstructions or now.pending:
            return False
        return any(
            isinstance(tensor, torch.nn.Parameter)
            or (m.is_weights and address(tensor) in self.drawn)
            for tensor, m in call.pairs()
        )

    def cut(self, outputs: Any, call: Call, given: Marks) -> Any:
        if isinstance(outputs, tuple):
            return tuple(self.cut(output, call, given) for output in outputs)
        if outputs is None:
            return None
        weights = [(tensor, marks) for tensor, marks in call.pairs() if marks.is_weights]
        source = Source(outputs.detach().requires_grad_(), bool(given.cut_off()), given, weights)
        self.sources.append(source)
        output = source.leaf.clone()  # which the user's code may change in place
        marks = Marks(
            sources=frozenset([source]),
            ancestors=given.ancestors | {source},
            noise=given.noise,
            draws=given.draws,
            picks=given.picks,
        )
        self.mark(
            output, marks if output.requires_grad else replace(marks, detached=marks.cut_off())
        )
        return output

    # ---- The reconstruction ----

    def reconstruction(self, call: Call) -> Reconstruction | None:
        name, pairs = call.name, call.pairs()
        if name not in SQUARED_ERRORS | CROSS_ENTROPIES | PRODUCTS:
            return None
        decoded = [(t, m) for t, m in pairs if m.has_layer and not m.reconstructions]
        decoded = [(t, m) for t, m in decoded if t.requires_grad and torch.is_grad_enabled()]
        targets = [self.data.as_target(t) for t, m in pairs if decoded and not m.sources]
        target = next((t for t in targets if t is not None), None)
        if target is None:
            return None
        compared, its = decoded[0]
        is_gaussian, output, logits = name in SQUARED_ERRORS, compared, its.logits
        if logits is None and name in PRODUCTS and len(its.sources) == 1:
            logits = next(iter(its.sources)).leaf  # as in x * softplus(-logits)
        if not is_gaussian and logits is not None and logits.numel() == output.numel():
            output = logits.reshape(output.shape)
        is_swapped = name in BERNOULLIS and compared is not call.operands[0]
        copies = output.clone(), compared.clone(), target.detach().clone()
        output, compared, target = torch.broadcast_tensors(*copies)
        self.reconstructions.append(
            Reconstruction(output, compared, target, name, is_gaussian, is_swapped, its)
        )
        if name == "gaussian_nll_loss":
            self.reconstructions[-1].companions.update(call.marks[-1].sources)
        return self.reconstructions[-1]

    # ---- Draws ----

    def noise_among(self, call: Call) -> Tensor | None:
        """The operand that is noise, if the model is scaling it or adding it to a mean."""
        marks = call.marks
        if not any(m.sources for m in marks) or any(m.reconstructions or m.pending for m in marks):
            return None
        for tensor, m in call.pairs():
            if not tensor.is_floating_point() or not self.inputs.is_constant(tensor, m):
                continue
            is_normal = any(noise.function in NORMAL for noise in m.noise)
            if is_normal or (m.noise and len(tensor.unique()) > 2):  # with two it is a mask
                return tensor
            # Noise made before the call, or by NumPy, is known only by its look.
            is_scaled = call.name in PRODUCTS or call.name == "addcmul"
            has_rows = tensor.ndim > 1 or any(m.is_weights for m in marks)
            if is_scaled and has_rows and tensor.min() < 0 < tensor.max():
                return tensor
        return None

    def start_draw(self, noise: Tensor, call: Call) -> Draw:
        """Give the function the noise with a handle on it."""
        shape = np.broadcast_shapes(*(operand.shape for operand in call.operands))
        handle = noise.new_zeros(shape, requires_grad=True)
        draw = Draw(noise.detach().expand(shape).clone(), self.marks_of(noise).noise, handle)
        if call.is_in_place and noise is call.args[0]:
            noise.add_(handle)
        else:
            call.substitute(noise, noise + handle)
        return draw

    def finish_draws(self, z: Tensor, now: Marks) -> Marks:
        """A sum of weights with noise is a draw of weights. Any other is z."""
        first_entry = sum(draw.z.numel() for draw in self.draws)
        # Scaled noise that is used again, as with the opposite sign, makes another draw.
        finished = frozenset(d if d.z is None else replace(d) for d in now.pending)
        for draw in finished:
            draw.z, draw.marks, draw.first_entry = z.clone(), now, first_entry
            self.draws.append(draw)
        if not now.has_layer:
            self.drawn.add(address(z))
            return replace(now, pending=frozenset(), weight_draws=now.weight_draws | finished)
        entries = tagged(DRAW, first_entry + np.arange(z.numel()).reshape(z.shape))
        self.tags.write(z, only(self.tags.read(z), ROW, LOST) | entries)  # draw.z keeps the rest
        return replace(now, pending=frozenset(), draws=now.draws | finished)

"""Follow one call of a loss, function by function, and note where z, x and the classes enter.

Each layer's output is replaced by an equal tensor with no history. One pass back from the loss then
gives its gradient at the layers that it reads directly, which by the chain rule settles the
gradient of every parameter before them. measuring.py checks that chain.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bssl_kit.oracle.pytorch import CannotFollow, functions
from bssl_kit.oracle.pytorch.data import Data
from bssl_kit.oracle.pytorch.functions import Call
from bssl_kit.oracle.pytorch.inputs import Inputs
from bssl_kit.oracle.pytorch.marks import UNMARKED, Draw, Kink, Marks, Noise, Reconstruction, Source
from bssl_kit.oracle.pytorch.operations import Tracer, callers, tensors_in, users_line
from bssl_kit.oracle.pytorch.tagging import BYPASS, DRAW, LOST, ROW, only, span, tagged

RESCALED, MASKED, UNSEEN = "z is rescaled", "z is masked", "computed out of sight"
TWO_FACTORS = "scaled noise is multiplied by another array"
LARGEST_PADDING = 1e-4
FAR_NEARER = 0.01  # a ratio of two gaps


def address(tensor: Tensor) -> int:
    """Marks go with the memory, so that they outlive views, .data and Variable(...)."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):
        kind = "a sparse tensor" if tensor.layout != torch.strided else "vmap, or another transform"
        raise CannotFollow(f"it uses {kind}, at {users_line()}. Check a plain version") from None


def gap(compared: Tensor, logits: Tensor) -> float:
    """From the nearest of p, log p and the logits. In 1 - sigmoid(a), the logits are -a."""
    forms = logits.sigmoid(), torch.nn.functional.logsigmoid(logits), logits
    return min(torch.dist(compared.abs(), form.abs()).item() for form in forms)


class Watcher(TorchFunctionMode):
    def __init__(self, data: Data, names: dict[Tensor, str]) -> None:
        super().__init__()
        self.data, self.names, self.tracer = data, names, Tracer()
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
            name = self.names.get(tensor, f"a {list(tensor.shape)} parameter at {users_line()}")
            self.sources.append(Source(tensor, tensor.requires_grad, name=name))
            self.mark(tensor, Marks(sources=frozenset(self.sources[-1:])))
        _, marks = self.marked.get(address(tensor), (None, UNMARKED))
        if marks is UNMARKED and tensor.grad_fn is not None:
            return Marks(notes=frozenset([UNSEEN]))
        return marks

    def mark(self, tensor: Tensor, marks: Marks) -> None:
        self.marked[address(tensor)] = tensor, marks
        self.history.append((tensor, marks))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, functions.name_of(func)
        name = full_name.strip("_")
        if name in functions.READ_NO_VALUE:
            return func(*args, **kwargs)
        if name == "backward":
            raise CannotFollow(f"it calls backward(), at {users_line()}. Return the loss instead")
        is_in_place = full_name == f"{name}_" or name in ("iadd", "isub", "imul", "setitem")
        operands = tensors_in([args, list(kwargs.values())])
        is_filled = is_in_place and name in functions.RANDOM
        if name in functions.READ_ONLY_THE_FIRST:
            operands = operands[:1]
        elif is_filled or name.endswith("_like") or name.startswith("new"):
            operands = []  # these take only a shape from their argument
        call = Call(name, args, kwargs, is_in_place, operands, [*map(self.marks_of, operands)])
        with functions.without_checkpoints():
            self.inputs.tag_x(call)
            with self.tracer:
                self.inputs.tag_inputs(call)
                return self.run(func, call)

    def run(self, func: Any, call: Call) -> Any:
        now = call.joint
        if reconstruction := self.reconstruction(call):
            now = replace(now, reconstructions=now.reconstructions | {reconstruction})
        elif (noise := self.noise_among(call)) is not None:
            now = replace(now, pending=now.pending | {self.start_draw(noise, call)})
        elif self.is_layer(call, now):
            if any(frame.f_code.co_name == "compile_wrapper" for frame in callers()):
                raise CannotFollow("it runs under torch.compile. Check it before you compile it")
            with torch.no_grad():
                outputs = func(*call.args, **call.kwargs)
            return self.cut(outputs, call, now)
        elif self.has_resized_logits(call):
            call.substitute(call.operands[0], self.cut(call.operands[0], call, now))
            return self.__torch_function__(func, (), call.args, call.kwargs)
        now = self.before(call, now)
        self.note_meetings(call, now)

        result = func(*call.args, **call.kwargs)
        if call.name in functions.RANDOM:
            self.draws_without_gradient |= call.name == "normal" and now.has_layer
            is_randn = call.name == "normal" and len(call.args) == 1 and not call.kwargs
            noise_from = "randn" if is_randn else call.name
            now = replace(now, noise=now.noise | {Noise(noise_from, result.detach().clone())})
        has_a_mean = any(m.sources and not m.pending for m in call.marks)
        if call.name in functions.SUMS and now.pending and has_a_mean:
            now = self.finish_draws(result, now)
        if call.name in functions.SUMMARIES and not now.sources:
            self.inputs.tag_summary(call.operands[0], result)
        if self.is_kink(func, call, now):
            now = replace(now, kinks=now.kinks | {Kink(call.operands[0])})
        self.after(call.args[0] if call.is_in_place and call.args else result, call, now)
        return result

    # ---- Marks ----

    def before(self, call: Call, now: Marks) -> Marks:
        """Keep what an activation or a logarithm is given, since it may work in place."""
        name, operands = call.name, call.operands
        if name in functions.LOG_GAMMAS:
            return replace(now, notes=now.notes | {name})
        has_pending_draw = name in functions.PRODUCTS and any(m.pending for m in call.marks)
        if has_pending_draw and any(len(t.unique()) > 1 for t, m in call.pairs() if not m.sources):
            return replace(now, notes=now.notes | {TWO_FACTORS})
        if not now.has_layer:
            return now
        if name in functions.SIGMOIDS and now.logits is None:
            return replace(now, logits=operands[0].clone())
        if name in functions.SOFTMAXES and len(call.marks[0].sources) == 1:
            (source,) = call.marks[0].sources
            if not source.has_softmax and self.is_in_order(operands[0], source.leaf):
                source.class_logits = operands[0].clone()
            source.has_softmax = True
        if name in functions.SUMS | functions.PRODUCTS and now.is_z:
            is_masked = any(len(t.unique()) == 2 for t, m in call.pairs() if not m.sources)
            now = replace(now, notes=now.notes | {MASKED if is_masked else RESCALED})
        if name in functions.PADDINGS:
            numbers = [a for a in (*call.args, *call.kwargs.values()) if isinstance(a, float)]
            return replace(now, padding=next((a for a in numbers if 0 < a <= LARGEST_PADDING), 0))
        if name == "log" and call.marks[0].padding:
            self.paddings.add(call.marks[0].padding)
        return now

    def is_in_order(self, tensor: Tensor, other: Tensor) -> bool:
        """Whether the two have one shape, and each entry belongs to the same row in both."""
        rows = (span(self.tags.read(t), ROW).high for t in (tensor, other))
        return tensor.shape == other.shape and bool(np.all(np.equal(*rows)))

    def note_meetings(self, call: Call, now: Marks) -> None:
        """What a layer's output is combined with, apart from the noise of a draw."""
        layers = [source for source in now.sources if source.inputs]
        for tensor, marks in call.pairs() if layers else []:
            is_of_x = not marks.draws and only(self.tags.read(tensor), BYPASS)
            is_input = is_of_x or now.pending or call.name in functions.JOINS
            is_an_array = not (is_input or marks.sources) and bool(tensor.flatten().diff().any())
            for layer in layers:
                is_as_large = not marks.sources or tensor.numel() == layer.leaf.numel()
                layer.meets_x |= bool(is_of_x) and is_as_large
                layer.meets_an_array |= is_an_array
                layer.meets_erf |= call.name in functions.SPECIAL

    @staticmethod
    def is_kink(func: Any, call: Call, now: Marks) -> bool:
        """A clamp that gives one result whatever it is given has none: it drops its term."""
        is_of_one_tensor = sum(bool(m.sources) for m in call.marks) == 1
        if call.name not in functions.KINKS or not is_of_one_tensor or not now.has_layer:
            return False
        if call.name in ("clamp", "clip") and call.args and call.args[0].is_floating_point():
            ends = [torch.full_like(call.args[0], end) for end in (-np.inf, np.inf)]
            if torch.equal(*(func(end, *call.args[1:], **call.kwargs) for end in ends)):
                return False
        is_reduction = call.name == "max" and any(isinstance(a, int) for a in call.args)
        return not (is_reduction or "dim" in call.kwargs or now.padding or now.reconstructions)

    def after(self, result: Any, call: Call, now: Marks) -> None:
        has_gradient = any(operand.requires_grad for operand in call.operands)
        if not (now.sources or now.noise or now.notes or has_gradient):
            return
        was_compared = any(m.reconstructions for m in call.marks)
        others = [m for m in call.marks if not m.reconstructions and was_compared]
        is_scaled_whole = call.name in functions.PRODUCTS and all(m.is_weights for m in others)
        for source in (source for marks in others for source in marks.sources):
            source.weighs_error |= call.name in functions.PRODUCTS
        for tensor in tensors_in(result):
            is_view = any(address(tensor) == address(operand) for operand in call.operands)
            if is_view and not call.is_in_place:
                self.history.append((tensor, self.marks_of(tensor)))
                continue
            is_pick = not tensor.is_floating_point()
            self.mark(tensor, replace(now, picks=now.picks | now.sources) if is_pick else now)
            for reconstruction in now.reconstructions:
                if tensor.numel() == reconstruction.target.numel() or is_scaled_whole:
                    reconstruction.companions.update(*(m.sources for m in others))

    # ---- Layers ----

    def is_layer(self, call: Call, now: Marks) -> bool:
        """Weights meet an input: in a layer's own function, or as a bias added by hand."""
        if call.is_in_place:
            return False
        if call.name in functions.LAYERS:
            return call.is_layer_function
        if call.name != "add" or not now.has_layer or now.reconstructions or now.pending:
            return False
        return any(
            isinstance(tensor, torch.nn.Parameter)
            or (m.is_weights and address(tensor) in self.drawn)
            for tensor, m in call.pairs()
        )

    @staticmethod
    def has_resized_logits(call: Call) -> bool:
        """A softmax of some of a layer's outputs, or of more than them, gets a layer of its own."""
        if call.name not in functions.SOFTMAXES or call.joint.reconstructions:
            return False
        shape, layers = call.operands[0].shape, [s.leaf for s in call.marks[0].sources if s.inputs]
        return len(layers) == 1 and layers[0].shape[:-1] == shape[:-1] and layers[0].shape != shape

    def cut(self, outputs: Any, call: Call, given: Marks) -> Any:
        """A layer's outputs, as equal tensors whose history starts at a new Source."""
        if isinstance(outputs, tuple):
            return tuple(self.cut(output, call, given) for output in outputs)
        if outputs is None:
            return None
        is_trained = any(source.is_trained for source in given.sources)
        leaf = outputs.detach().requires_grad_()
        source = Source(leaf, is_trained, given, call.pairs(), call.name)
        source = next(filter(source.repeats, self.sources), source)
        if source.leaf is leaf:
            self.sources.append(source)
        output = source.leaf.clone()  # which the user's code may change in place
        marks = Marks(
            sources=frozenset([source]),
            ancestors=given.ancestors | {source},
            noise=given.noise,
            draws=given.draws,
            picks=given.picks,
        )
        self.mark(output, marks)
        return output

    # ---- The reconstruction ----

    def reconstruction(self, call: Call) -> Reconstruction | None:
        name, pairs = call.name, call.pairs()
        if name not in functions.SQUARED_ERRORS | functions.CROSS_ENTROPIES | functions.PRODUCTS:
            return None
        decoded = [(t, m) for t, m in pairs if m.has_layer and not m.reconstructions]
        decoded = [(t, m) for t, m in decoded if t.requires_grad and torch.is_grad_enabled()]
        targets = [self.data.as_target(t) for t, m in pairs if decoded and not m.sources]
        if not any(targets):
            return None
        target, sign, is_complement = next(filter(None, targets))
        compared, its = decoded[0]
        is_gaussian, output, logits = name in functions.SQUARED_ERRORS, compared, its.logits
        if name in functions.SUMS and ("add" in name) == (sign > 0):  # as in -mean + x
            output = -compared if its.negate(compared) else compared
        if logits is None and name == "binary_cross_entropy":
            logits = compared.logit()
        if logits is None and name in functions.PRODUCTS and len(its.sources) == 1:
            logits = next(iter(its.sources)).leaf  # as in x * softplus(-logits)
        if not is_gaussian and logits is not None and logits.numel() == output.numel():
            output = logits.reshape(output.shape)
            is_negated = gap(compared, -output) < FAR_NEARER * gap(compared, output)
            output = -output if is_negated and not is_complement else output
        is_swapped = name in functions.BERNOULLIS and compared is not call.operands[0]
        copies = torch.broadcast_tensors(output.clone(), compared.clone(), target.detach().clone())
        found = Reconstruction(name, is_gaussian, is_swapped, is_complement, its, *copies)
        if name == "gaussian_nll_loss":
            found.companions.update(call.marks[-1].sources)
        self.reconstructions.append(found)
        return found

    # ---- Draws ----

    def noise_among(self, call: Call) -> Tensor | None:
        """The operand that is noise, if the model is scaling it or adding it to a mean."""
        now, is_arithmetic = call.joint, call.name in functions.SUMS | functions.PRODUCTS
        if not (is_arithmetic and now.sources) or now.reconstructions or now.pending:
            return None
        for tensor, m in call.pairs():
            if not tensor.is_floating_point() or not self.inputs.is_constant(tensor, m):
                continue
            is_normal = any(noise.function in functions.NORMAL for noise in m.noise)
            if is_normal or (m.noise and len(tensor.unique()) > 2):  # with two it is a mask
                return tensor
            # Noise made before the call, or by NumPy, is known only by its look.
            is_scaled = call.name in functions.PRODUCTS or call.name == "addcmul"
            has_rows = tensor.ndim > 1 or any(m.is_weights for m in call.marks)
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
        if finished := [draw for draw in self.draws if draw.gives(z, now.sources)]:
            z.copy_(finished[0].z)
        else:
            # Scaled noise that is used again, as with the opposite sign, makes another draw.
            finished = [d if d.z is None else replace(d) for d in now.pending]
            first_entry = sum(draw.z.numel() for draw in self.draws)
            for draw in finished:
                draw.z, draw.marks, draw.first_entry = z.clone(), now, first_entry
            self.draws += finished
        now = replace(now, pending=frozenset())
        if not now.has_layer:
            self.drawn.add(address(z))
            return replace(now, weight_draws=now.weight_draws.union(finished))
        entries = tagged(DRAW, finished[0].first_entry + np.arange(z.numel()).reshape(z.shape))
        self.tags.write(z, only(self.tags.read(z), ROW, LOST) | entries)  # draw.z keeps the rest
        other_noise = now.noise.difference(*(draw.origins for draw in finished))
        return replace(now, draws=now.draws.union(finished), noise=other_noise)

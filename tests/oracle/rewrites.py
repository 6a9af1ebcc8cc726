"""Rewrites of the right styles' source that keep the loss's value and its gradient.

Whether a rewrite keeps them is measured, without the oracle.
"""

import ast
import random
from functools import cache
from itertools import islice

import torch
from source_mutants import Mutant, SeededNoise, class_of, measured, style_of
from styles import STYLES

REPEATED, REORDERED, INLINED, OTHER_FORM = KINDS = (
    "A call repeated",
    "Reordered",
    "Inlined",
    "A library form for a written one, or the reverse",
)
SAME = 1e-9
FUNCTIONAL = "torch.nn.functional"

# Other ways to write a function of {0}, or a method of it. {1} is its next argument.
FORMS = {
    "exp": ["torch.expm1({0}) + 1", "2.718281828459045 ** {0}"],
    "log": ["torch.log1p({0} - 1)", "torch.xlogy(1, {0})"],
    "sqrt": ["{0} ** 0.5", "1 / torch.rsqrt({0})"],
    "square": ["{0} * {0}"],
    "tanh": ["2 * torch.sigmoid(2 * {0}) - 1"],
    "relu": ["{0}.clamp(min=0)", "torch.where({0} > 0, {0}, 0)"],
    "sigmoid": ["1 / (1 + torch.exp(-{0}))", "1 - torch.sigmoid(-{0})"],
    "softplus": ["torch.log1p(torch.exp({0}))", f"-{FUNCTIONAL}.logsigmoid(-{{0}})"],
    "logsigmoid": [f"-{FUNCTIONAL}.softplus(-{{0}})", "torch.sigmoid({0}).log()"],
    "softmax": ["{0}.log_softmax({1}).exp()", "{0}.exp() / {0}.exp().sum({1}, keepdim=True)"],
    "log_softmax": ["{0} - {0}.logsumexp({1}, keepdim=True)", "{0}.softmax({1}).log()"],
    "logsumexp": ["{0}.exp().sum({1}).log()"],
    "sum": ["{0}.mean({1}) * {0}.shape[{1}]", "{0}.movedim({1}, -1) @ {0}.new_ones({0}.size({1}))"],
    "mean": ["{0}.sum() / {0}.numel()", "{0}.sum({1}) / {0}.shape[{1}]"],
    "cat": ["torch.hstack({0})"],
    "randn_like": [
        "torch.empty_like({0}).normal_()",
        "torch.distributions.Normal(torch.zeros_like({0}), 1).rsample()",
    ],
    "rsample": ["{0}.mean + {0}.stddev * torch.randn_like({0}.mean)"],
    "mse_loss": ["({1} - {0}).square().sum()", "({0} * {0} - 2 * {0} * {1} + {1} * {1}).sum()"],
    "cross_entropy": [
        f"{FUNCTIONAL}.nll_loss({{0}}.log_softmax(1), {{1}})",
        "-torch.distributions.Categorical(logits={0}).log_prob({1}).mean()",
    ],
}
BERNOULLIS = {
    "binary_cross_entropy": [
        "-torch.xlogy({1}, {0}) - torch.xlogy(1 - {1}, 1 - {0})",
        "-((1 - {1}) * torch.log1p(-{0}) + {1} * {0}.log())",
    ],
    "binary_cross_entropy_with_logits": [
        f"{FUNCTIONAL}.softplus({{0}}) - {{1}} * {{0}}",
        "-((1 - {1}) * torch.sigmoid(-{0}).log() + {1} * torch.sigmoid({0}).log())",
    ],
}
for function, forms in BERNOULLIS.items():
    FORMS[function] = [f"({form}){reduction}" for form in forms for reduction in ("", ".sum()")]
OPERATOR_FORMS = {
    ast.Add: ["torch.add({0}, {1})", "torch.stack(torch.broadcast_tensors({0}, {1})).sum(0)"],
    ast.Sub: ["torch.sub({0}, {1})"],
    ast.Mult: ["torch.mul({0}, {1})", "torch.einsum('...,...->...', {0}, {1})"],
    ast.Pow: ["torch.pow({0}, {1})", "{0} * {0}"],
    ast.MatMult: [FUNCTIONAL + ".linear({0}, {1}.T)", "torch.einsum('...i,io->...o', {0}, {1})"],
}
ORDERS = {
    ast.Add: ["{1} + {0}", "{0} - -{1}"],
    ast.Sub: ["-{1} + {0}", "-({1} - {0})"],
    ast.Mult: ["{1} * {0}", "-{0} * -{1}"],
    ast.Div: ["1 / {1} * {0}"],
}


def filled(forms, operands):
    texts = [f"({ast.unparse(operand)})" for operand in operands]
    return [form.format(*texts) for form in forms if len(texts) > ("{1}" in form)]


def definitions(method):
    """For each name that is assigned, expressions that may give its value again."""
    found = {}
    for node in ast.walk(method):
        if isinstance(node, ast.Assign):
            target, text = node.targets[0], f"({ast.unparse(node.value)})"
            for i, name in enumerate(getattr(target, "elts", [target])):
                again = text if name is target else f"{text}[{i}]"
                found.setdefault(ast.unparse(name), []).append(again)
    return found


def rewrites_of_node(node, defined):
    match node:
        case ast.Name(name, ast.Load()):
            for text in defined.get(name, []):
                yield REPEATED if "self." in text else INLINED, text
        case ast.BinOp(left, op, right):
            for kind, table in (REORDERED, ORDERS), (OTHER_FORM, OPERATOR_FORMS):
                yield from ((kind, text) for text in filled(table.get(type(op), []), [left, right]))
        case ast.Call(ast.Attribute(owner, name), arguments, keywords):
            operands = [*arguments, *(k.value for k in keywords if k.arg == "dim")]
            operands = operands if ast.unparse(owner) in ("torch", "F") else [owner, *operands]
            yield from ((OTHER_FORM, text) for text in filled(FORMS.get(name, []), operands))
            yield REPEATED, filled(["({0} + {0}) / 2"], [node])[0]


@cache
def rewrites_of(name):
    tree, _, first = class_of(name)
    places, found = {node: i for i, node in enumerate(ast.walk(tree))}, []
    for method in tree.body[0].body:
        if isinstance(method, ast.FunctionDef) and method.name != "__init__":
            defined = definitions(method)
            for node in ast.walk(method):
                for kind, new in rewrites_of_node(node, defined):
                    line = first + node.lineno - 1
                    found.append((Mutant(name, places[node], line, ast.unparse(node), new), kind))
    return found


@cache
def original(name):
    return measured(STYLES[name], SeededNoise)


def keeps_the_loss(rewrite):
    try:
        found = measured(style_of(rewrite), SeededNoise)
    except (TypeError, ValueError, AttributeError, LookupError, NameError, RuntimeError):
        return False  # the form does not suit these operands, as when one is a shape
    return bool(torch.dist(found, original(rewrite.style)) <= SAME * found.norm())


def sample(name, kind, count, seed):
    """That many rewrites of one kind that keep the style's loss."""
    every = [rewrite for rewrite, its_kind in rewrites_of(name) if its_kind == kind]
    shuffled = random.Random(seed).sample(every, len(every))
    return list(islice(filter(keeps_the_loss, shuffled), count))

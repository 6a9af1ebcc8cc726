"""A layer or a draw that is computed again, with equal values from equal inputs, is one call."""

from torch import Tensor

from bssl_kit.oracle.pytorch.marks import Draw, Marks, Source, differentiate


def earlier_call(layer: Source, sources: list[Source]) -> Source | None:
    def origins(source: Source) -> list[tuple]:
        return [(m.sources, m.draws, t.requires_grad, t.dtype) for t, m in source.operands]

    def values(source: Source) -> list[Tensor]:
        return [source.leaf, *(tensor for tensor, _ in source.operands)]

    alike = (s for s in sources if s.function == layer.function and origins(s) == origins(layer))
    return next((s for s in alike if all(map(Tensor.equal, values(s), values(layer)))), None)


def earlier_draws(z: Tensor, marks: Marks, draws: list[Draw]) -> list[Draw]:
    """The gradients must be equal too, since one of the two may have had a part detached."""

    def gradients(tensor: Tensor) -> dict[Source, list[float]]:
        return {s: g.tolist() for s, g in differentiate(tensor.sum(), marks.sources).items()}

    alike = (draw for draw in draws if draw.marks.sources == marks.sources and draw.z.equal(z))
    return [draw for draw in alike if gradients(draw.z) == gradients(z)]

"""The gradients that a user recorded, as views of each network."""

from dataclasses import replace

import numpy as np

from bssl_kit.archive import Arrays
from bssl_kit.oracle.formula.claims import claims_of
from bssl_kit.oracle.formula.fitting import NETWORKS, ROUNDING
from bssl_kit.oracle.formula.values import DraftReport
from bssl_kit.oracle.mistakes import draws
from bssl_kit.oracle.mistakes.entry import Mistake
from bssl_kit.oracle.record import WEIGHTS, Gradient, Record, Slopes, View
from bssl_kit.oracle.recorded.reading import Positions, Tensors
from bssl_ref import Array

Place = tuple[str, str]  # a batch, or WEIGHTS, and the reference's name for an output


def network_of(place: Place) -> str:
    rows, name = place
    if rows == WEIGHTS:
        return WEIGHTS
    return "q_z" if name == "z" else name[: len("p_x")]


def draw_of(place: Place) -> tuple[Place, Place, Place]:
    """The draw, the mean and the log-variance of the Gaussian that this output belongs to."""
    rows, name = place
    if rows == WEIGHTS:
        array = name.rsplit("/", 1)[0]
        return (rows, f"{array}/draw"), (rows, f"{array}/mean"), (rows, f"{array}/log_var")
    return (rows, "z"), (rows, "q_z_mean"), (rows, "q_z_log_var")


class Gradients:
    """Moves gradients between the user's tensors and the reference's."""

    def __init__(
        self, file: Arrays, record: Record, tensors: Tensors, positions: Positions
    ) -> None:
        self.record, self.tensors, self.positions = record, tensors, positions
        self.given = {
            place: self.restated(place, file[f"grad/{tensor.key}"].astype(float))
            for place, tensor in tensors.items()
            if f"grad/{tensor.key}" in file
        }

    def restated(self, place: Place, gradient: Array) -> Array:
        """A gradient for a scale or for probabilities, as one for the log-variance or logits."""
        tensor = self.tensors[place]
        if tensor.key.endswith("y_probs"):  # only changes that keep a sum of 1 count
            gradient = gradient - np.sum(tensor.recorded * gradient, axis=-1, keepdims=True)
        return gradient / tensor.slope

    def gathered(self, place: Place, slopes: Slopes) -> Array:
        """The reference's gradient for an output, in the user's layout."""
        shape = self.tensors[place].value.shape
        if place not in slopes:
            return np.zeros(shape)
        at = self.positions[place].ravel()
        return np.bincount(at, slopes[place].ravel(), np.prod(shape, dtype=int)).reshape(shape)

    def through_draw(self, place: Place, power: float) -> Array:
        """What the draw's own gradient adds at its mean or log-variance.

        The draw is mean + variance^power * noise. The right power is 1/2.
        """
        draw, mean, _ = draw_of(place)
        at = self.positions[draw]
        share = self.given[draw].ravel()[at] / np.bincount(at.ravel())[at]
        if place != mean:
            offset = self.tensors[draw].value.ravel()[at]
            offset = offset - self.tensors[mean].value.ravel()[self.positions[mean]]
            share = share * power * offset
        return self.gathered(place, {place: share})

    def has_flow(self, place: Place) -> bool:
        """True if the gradient there includes a path through a draw."""
        if self.record.declared.gradients == "direct":
            return False
        if network_of(place) == WEIGHTS:
            return bool(self.record.batches) or draw_of(place)[0] in self.tensors
        return network_of(place) == "q_z"

    def usable(self) -> list[Place]:
        """A draw's own gradient passed through the user's networks, so it is taken on trust."""
        usable = []
        for place in self.given:
            draw, _, _ = draw_of(place)
            can_subtract_flow = place != draw and draw in self.given
            if can_subtract_flow or not self.has_flow(place):
                usable.append(place)
        return usable

    def view(self, places: list[Place], power: float | None, mistake: Mistake | None) -> View:
        gradients, epsilon = [], ROUNDING[self.record.precision]
        for place in places:
            value, rounding = self.given[place], 0.0
            if self.has_flow(place):
                draw = draw_of(place)[0]
                largest = 1 + np.abs(self.tensors[draw].value).max()
                rounding = epsilon * largest * np.linalg.norm(self.given[draw])
                if power is not None:
                    value = value - self.through_draw(place, power)
            gradients.append(Gradient(f"grad/{self.tensors[place].key}", value, float(rounding)))

        def pull_back(slopes: Slopes) -> list[Array]:
            return [self.gathered(place, slopes) for place in places]

        return View(gradients, pull_back, mistake=mistake)

    def views(self) -> dict[str, list[View]]:
        views = {}
        for network in NETWORKS:
            places = [place for place in self.usable() if network_of(place) == network]
            if not places:
                continue
            views[network] = [self.view(places, 1 / 2, None)]
            if network == "q_z" and self.has_flow(places[0]):
                views[network].append(self.view(places, 1, draws.z_noise_scaled_by_variance))
                views[network].append(self.view(places, None, draws.z_detached))
        return views

    def cover_all(self) -> bool:
        """True if every output that training moves has a gradient that can be used."""
        for place, tensor in self.tensors.items():
            is_draw = network_of(place) in ("q_z", WEIGHTS) and place == draw_of(place)[0]
            is_fixed = place[1] == "p_x_log_var" and np.ptp(tensor.value) == 0
            if not (is_draw or is_fixed or place in self.usable()):
                return False
        return True

    def of_reference(self, draft: DraftReport) -> Arrays:
        """The declared loss's gradient for each recorded tensor, with the others held still."""
        reference, record = draft.reference, self.record
        claim = next(claim for claim in claims_of(record) if claim.key == record.differentiated)
        reading = replace(draft.guess, mistakes={}, views={})
        totals = {place: np.zeros(tensor.value.shape) for place, tensor in self.tensors.items()}
        for term, weight in claim.weights.items():
            for network in NETWORKS:
                if reference.reaches(term, network) and term not in claim.free:
                    slopes = reference.gradient(term, network, reading)
                    for place in slopes.keys() & totals.keys():
                        totals[place] += claim.sign * weight * self.gathered(place, slopes)
        return {f"grad/{t.key}": totals[place] * t.slope for place, t in self.tensors.items()}

"""Follow each batch's rows through every part of the model."""

import numpy as np

from bssl_kit.oracle.pytorch import CannotFollow, Mistaken, rows, scope
from bssl_kit.oracle.pytorch.data import as_numpy, places_of
from bssl_kit.oracle.pytorch.gaussians import check_noise_is_used_as_drawn, gaussian_of
from bssl_kit.oracle.pytorch.links import Links
from bssl_kit.oracle.pytorch.locating import ModelParts
from bssl_kit.oracle.pytorch.marks import Source
from bssl_kit.oracle.pytorch.tagging import NONE
from bssl_ref import Array


class Wiring:
    """Where each batch's rows lie in each part's output. Making one establishes every link."""

    def __init__(self, parts: ModelParts) -> None:
        self.parts, self.data = parts, parts.data
        watched, reconstructions = parts.watched, parts.reconstructions
        scope.check_likelihood(watched, reconstructions)
        scope.check_one_latent(watched, reconstructions)
        for reconstruction in reconstructions:
            scope.check_z_is_drawn(parts, reconstruction)
            scope.check_y_is_given(parts, reconstruction)
        scope.check_each_network_runs_once(parts)
        scope.check_each_layer_passes_a_gradient(watched, parts.draws)
        scope.check_noise_enters_through_z(watched, parts.draws)
        self.gaussians = [gaussian_of(draw) for draw in parts.draws]
        for gaussian in self.gaussians:
            check_noise_is_used_as_drawn(gaussian)
        scope.check_kl_is_unclamped(parts, self.gaussians)

        self.n_classes = parts.count_classes()
        self.links = Links(parts.watcher, parts.draws, self.n_classes, parts.has_classes)
        self.links.check_means_and_scales()
        self.follow_decoders()
        self.q_y_places = self.follow_classifiers()
        self.arrangements = self.arrange()
        self.p_y_places = self.follow_label_networks()

    def follow_decoders(self) -> None:
        parts, links = self.parts, self.links
        calls = [links.decoded(reconstruction) for reconstruction in parts.reconstructions]
        self.z_width = links.z_width(calls[0])
        places = [links.z_places(call, self.z_width) for call in calls]
        drawn = [links.rows_of("z", draw.line, draw.z, self.z_width) for draw in parts.draws]
        encoded = np.concatenate([links.classes(z) for z in drawn])  # the class of each row of z
        given = np.concatenate([links.classes(call) for call in calls])
        for codes in np.unique(encoded), np.unique(given):
            if len(codes) == self.n_classes and self.n_classes in codes:
                raise CannotFollow("the classes are not coded as 0 to K - 1, or as plain one-hots")
        counts, classes = [], []
        for one, call, its_places in zip(parts.reconstructions, calls, places, strict=True):
            last = {s: g for s, g in parts.gradients.items() if s in one.marks.sources}
            counts.append(rows.counted_rows(call, last, parts.watcher.tags))
            classes.append(links.scored_classes(call, encoded[its_places], counts[-1]))
        self.z_places = np.concatenate(places)  # for each decoded row
        ids = [links.ids(call) for call in calls]
        self.decoded = rows.identify(self.data, ids, classes, counts)
        for network, read in ("encoder", encoded[self.z_places]), ("decoder", given):
            if np.ptp(np.sign(read[self.decoded.counts] + 1).tolist() or 0):
                raise CannotFollow(f"the {network} is seen to read y for only some rows")

    def logits_and_gradients(self, layers: list[Source]) -> tuple[Array, Array]:
        gradients = rows.stacked([self.parts.gradients[layer] for layer in layers])
        return as_numpy(rows.stacked([layer.logits for layer in layers])), as_numpy(gradients)

    def follow_classifiers(self) -> dict[str, Array]:
        """For each batch that is classified, the row of q(y|x) for each of its own."""
        layers = self.parts.classifiers
        if not layers:
            return {}
        ids = np.concatenate([self.links.ids(self.links.classified("q(y|x)", s)) for s in layers])
        places = rows.rows_by_batch(self.data, ids, *self.logits_and_gradients(layers))
        return places or rows.fold_copies(self.data, ids, layers, self.parts.gradients)

    def arrange(self) -> dict[str, Array]:
        """For each batch that has a bound, its decoded rows as (L, B) or (L, K, B)."""
        arrangements, has_both = {}, len(self.q_y_places) == 2
        for batch in self.data.x:
            if batch not in self.decoded.batch:
                if batch == "labeled" and has_both and not self.parts.label_networks:
                    continue  # the labels train q(y|x) alone
                targets = [self.data.ids_in(r.target) for r in self.parts.watcher.reconstructions]
                due = self.data.ids[batch]
                if any(ids is not None and np.isin(due, ids).all() for ids in targets):
                    raise Mistaken(None, f"The {batch} rows are decoded, but get no gradient.")
                raise CannotFollow(f"we found no bound for the {batch} rows")
            if batch == "labeled" or batch not in self.q_y_places:
                arrangements[batch] = rows.under_one_class(self.decoded, self.data, batch)
                continue
            at = rows.under_each_class(self.decoded, self.data, self.n_classes)
            arrangements[batch] = at
            if np.any(self.decoded.classes[at] == NONE) and not self.parts.label_networks:
                if at.strides[1] == 0:
                    raise Mistaken("classes_not_enumerated", "No network reads y.")
                raise CannotFollow("no network is seen to read y, as a one-hot or by an embedding")
        return arrangements

    def follow_label_networks(self) -> dict[str, Array]:
        """For each decoded row, the label network's row that reads the same z."""
        layers = self.parts.label_networks
        if not (layers and self.parts.has_classes):
            return {}
        if "unlabeled" in self.arrangements and "unlabeled" not in self.q_y_places:
            raise CannotFollow("it has a label network, but no q(y|x) for the unlabeled rows")
        if any(x.inputs and x.inputs.draws.difference(self.parts.draws) for x in layers):
            raise CannotFollow("the label network reads another draw of z than the decoder does")
        calls = [self.links.classified("the label network's output", layer) for layer in layers]
        held = np.concatenate([self.links.z_places(call, self.z_width) for call in calls])
        found = {}
        for batch, at in self.arrangements.items():
            found[batch] = places_of(self.z_places[at].ravel(), held).reshape(at.shape)
            if np.any(found[batch] == NONE):
                detail = f"The label network does not score each z of the {batch} rows."
                raise Mistaken("log_p_y_dropped", detail)
        return found

"""The tour is pasted into a console line by line, as a student would, and its claims hold."""

import builtins
import code
import re
import sys

import matplotlib.image
import matplotlib.pyplot as plt
import numpy as np
import pytest
from helpers import ROOT, needs

import bssl_ref as ref
import figures
from bssl_kit.demos import tour as demo

TEXT = (ROOT / "docs/tour.md").read_text(encoding="utf-8")
LECTURE, *EXERCISES = TEXT.split("\n### Exercise ")
ANSWERS = (ROOT / "docs/answers.md").read_text(encoding="utf-8").split("\n## Exercise ")[1:]
REQUIRED = {"autograd", "numpy", "matplotlib", "bssl_ref", "bssl_kit", *sys.stdlib_module_names}


def blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


class Console(code.InteractiveConsole):
    """A console whose errors reach the test."""

    def showtraceback(self):
        raise

    def showsyntaxerror(self, *args, **options):
        raise

    def paste(self, block):
        for line in block.splitlines():
            waiting = self.push(line)
        assert not waiting, "the block must end in a blank line, or the console waits for more"


@pytest.fixture(scope="module")
def tour():
    """The variables that the lecture leaves."""

    def only_required(name, *args):
        assert name.split(".")[0] in REQUIRED
        return __import__(name, *args)

    console = Console({"__builtins__": vars(builtins) | {"__import__": only_required}})
    plt.switch_backend("agg")
    with pytest.MonkeyPatch.context() as patch, plt.rc_context():
        patch.setattr(plt, "show", plt.close)
        for block in blocks(LECTURE):
            console.paste(block)
    return console.locals


def test_the_bound_rises_to_just_under_the_evidence(tour):
    gaps = tour["log_evidence"] + np.array(tour["losses"])
    assert gaps[0] > 1 and 0 < gaps[-1] < 0.05


def test_only_the_weighted_objective_learns_the_moons(tour):
    assert tour["accuracy"](tour["model"]) > 0.97
    assert ref.predict_proba(tour["printed"], tour["x"][:1000]).max(axis=1).mean() < 0.6


def test_without_noise_in_z_accuracy_falls_and_the_penalty_would_be_large(tour):
    models = tour["noise_runs"]["Noise on"], tour["noise_runs"]["Noise off"]
    on, off = (tour["accuracy"](model) for model in models)
    assert on > 0.98 and off < 0.9
    paid, unpaid = (tour["penalty"](tour["label_logits"](model)).mean() for model in models)
    assert unpaid > 0.1 > 10 * paid


def test_without_noise_q_gives_up_unless_y_is_hidden_from_the_label_network(tour):
    on, off, hidden = map(tour["confidence_of_q"], tour["noise_runs"].values())
    assert off < 0.7 and min(on, hidden) > 0.95


def test_the_penalty_is_the_mean_kl_even_for_large_noise(tour):
    log_odds = np.array([0, 1, -4]) + 3 * np.array([-1, 1])[:, None]
    q, p = 1 / (1 + np.exp(-log_odds.mean(axis=0))), 1 / (1 + np.exp(-log_odds))
    kl = np.mean(q * np.log(q / p) + (1 - q) * np.log((1 - q) / (1 - p)), axis=0)
    found = tour["penalty"](np.stack([0 * log_odds, log_odds], axis=-1))
    np.testing.assert_allclose(found, kl)


def test_for_small_noise_the_penalty_follows_the_second_order_formula(tour):
    m, s = np.array([0, 1, -4]), 0.1
    log_odds = m + s * np.array([-1, 1])[:, None]  # two draws, at each of three points
    r = 1 / (1 + np.exp(-m))
    found = tour["penalty"](np.stack([0 * log_odds, log_odds], axis=-1))
    np.testing.assert_allclose(found, r * (1 - r) * s**2 / 2, rtol=0.01)


def test_the_printed_objective_fails_for_two_separate_reasons(tour):
    found = {name: tour["label_probability"](model) for name, model in tour["learned"].items()}
    assert found.pop("SSLPE, with none") > 0.95, "the control, which has neither cost"
    assert len(found) == 3 and max(found.values()) < 0.6


def test_the_most_uncertain_rows_cover_less_and_teach_less(tour):
    accuracy, distance = tour["results"]["choose_rows"]
    of_uncertain = tour["results"]["the most uncertain"]
    assert accuracy > of_uncertain[0] and distance < of_uncertain[1]


def test_the_disagreement_of_several_runs_falls_with_more_labels(tour):
    (one_run, three_runs), (_, with_more_labels) = tour["model_part"].values()
    assert three_runs > 1.25 * max(one_run, with_more_labels)


def test_the_numbers_in_exercise_7s_answer(tour):
    kl = ref.gaussian_kl(np.ones(1), np.log([0.1**2]))
    n_weights = sum(a.size for a in tour["params"]["p_y"])
    assert f"{kl:.2f} nats" in ANSWERS[6] and f"has {n_weights:,} weights" in ANSWERS[6]


def test_the_early_bump_goes_once_the_kl_of_z_counts_in_full(tour):
    def in_full(terms):
        per_class = np.mean(terms["log_p_x"] + terms["log_p_y"], axis=0) - terms["kl_z"]
        return np.sum(np.exp(terms["log_q_y"]).T * per_class, axis=0) + terms["entropy"]

    def bump(elbos):
        means = np.reshape(elbos, (50, -1)).mean(axis=1)  # of 20 steps each
        return means[:7].max() - means[7:12].mean()  # the warm-up ends at step 150

    steps = [terms["unlabeled"] for terms in tour["history"]]
    assert bump([terms["elbo"] for terms in steps]) > 0.15 > bump([in_full(t) for t in steps])


def test_eq_9_and_16_by_hand_are_the_references_objective(tour):
    arguments = (tour[name] for name in ("params", "data", "noise", "papers"))
    assert tour["eq_16"] == pytest.approx(ref.objective(*arguments)["objective"], rel=1e-12)


def test_only_the_added_term_learns_them_from_random_labels(tour):
    accuracy = tour["accuracy"]
    assert accuracy(tour["with_term"]) > 0.97 and accuracy(tour["without_term"]) < 0.9


def test_the_exact_posterior_over_the_weights_is_far_less_sure(tour):
    on_the_moons = np.isin(tour["line"][:, 0].round(6), [-1, 0, 1, 2])
    answers = (tour[name].probs[on_the_moons] for name in ("exact", "under_posterior"))
    sure, unsure = (probs.max(axis=1).mean() for probs in answers)
    assert sure > 0.95 and unsure < 0.85


def test_the_chains_forget_their_start_and_reach_eq_20s_prediction(tour):
    model = tour["model"]
    point = model.shift + model.scale * tour["unsure"]
    expected = ref.predict_proba(model, point, chains=200)[0, 1]
    largest_error = 0.5 / np.sqrt(500)
    np.testing.assert_allclose(np.array(tour["shares"])[:, -1], expected, atol=4.5 * largest_error)


def test_unlabeled_digits_help_and_the_mistakes_are_among_the_least_certain(tour):
    truth = tour["digits"][tour["held_out"]]
    is_right = tour["guesses"] == truth
    assert is_right.mean() > np.mean(tour["plain_guesses"] == truth)
    assert is_right[tour["order"][:30]].mean() > 0.95 > is_right[tour["order"][-30:]].mean() + 0.1
    assert np.array_equal(*(ref.as_vector(tour[name].params) for name in ("loaded", "reader")))


SLIPS = [
    ("np.exp(elbos) / np.sum(np.exp(elbos))", "ref.softmax(1.1 * elbos)"),
    ("log_var / 2", "log_var"),
    ("return up", "return down"),
    ("np.log(np.mean(np.exp(log_ratios - peak), axis=0))", "np.mean(log_ratios - peak, axis=0)"),
    ('terms["kl_z"]', 'ref.untraced(terms["kl_z"])'),
    (" - entropy(probs).mean(axis=0)", " - entropy(probs[0])"),
]


@pytest.mark.parametrize("number", range(1, 7))
def test_each_check_passes_its_answer_and_fails_its_start_and_a_slip(tour, number, capsys):
    start, check = blocks(EXERCISES[number - 1])
    (answer,) = blocks(ANSWERS[number - 1])
    console = Console(tour | {"recipe": tour["recipe"] | {"steps": 2}})
    slip = answer.replace(*SLIPS[number - 1])
    for attempt, verdict in (start, "not yet"), (slip, "not yet"), (answer, "right"):
        console.paste(attempt)
        console.paste(check)
        assert capsys.readouterr().out.splitlines()[0] == verdict


def test_as_a_notebook_the_tour_runs_every_block_and_shows_no_stale_picture():
    cells = needs("jupytext", "dev").reads(TEXT, "md").cells
    found = [cell.source.strip() for cell in cells if cell.cell_type == "code"]
    assert found == [block.strip() for block in blocks(TEXT)]
    prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
    assert re.findall(r"\]\((tour/.*?)\)", prose) == ["tour/models.png"]


def test_the_command_draws_the_cells_pictures_with_its_seed(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    first_two_cells = LECTURE.split("\n## 1.")[0].replace('"steps": 1000', '"steps": 2')
    page.write_text(first_two_cells + "\n## Exercises\n", encoding="utf-8")
    monkeypatch.setattr(demo, "IN_A_WHEEL", page)
    pictures = []
    for seed in "01":
        figures.main(["tour", "--seed", seed, "--out", str(tmp_path)])
        pictures.append(matplotlib.image.imread(tmp_path / "tour/boundary.png"))
    assert pictures[0].std() > 0.05 and not np.array_equal(*pictures)


def test_the_page_shows_a_picture_for_each_cell_that_draws_one_and_keeps_no_other():
    cells = demo.CELL.findall(LECTURE)
    assert all(("plt.show()" in cell) == bool(picture) for cell, picture in cells)
    drawn = {picture for _, picture in cells if picture} | {"tour/models"}
    assert drawn == {f"tour/{path.stem}" for path in (ROOT / "docs/tour").iterdir()}

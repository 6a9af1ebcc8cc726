"""What the command takes for rows, numbers, categories and codes. Nothing here trains."""

import itertools
from pathlib import Path

import numpy as np
import pytest
from helpers import needs
from test_classifier import pd

from bssl_kit.cli import main

run = needs("bssl_kit.classifier.command.run", "classifier")

N = 200
ROWS = np.arange(N)
LABELS = np.where(ROWS < 10, np.array(["no", "yes"])[ROWS % 2], "")
NOISE = np.random.default_rng(0).normal(size=N).round(2)
AMOUNTS = np.random.default_rng(1).choice(np.arange(20_000, 99_000), N, replace=False)
WEIGHTS = np.random.default_rng(2).integers(50, 110, N)
SIGNED = (NOISE * 1000).round(1)


class Fitted(Exception):
    """Carries the arguments of fit."""


@pytest.fixture
def read(tmp_path, monkeypatch, capsys):
    """The columns and labels that reach fit. A refusal raises ValueError."""

    def fit(self, x, y):
        raise Fitted([column.tolist() for column in x.T], y.tolist())

    def saved_and_read(table, *options, above="", **style):
        text = above + pd.DataFrame(table).to_csv(
            index=style.pop("index", False), sep=style.get("sep", ",")
        )
        Path("rows.csv").write_bytes(text.encode(style.get("encoding", "utf-8")))
        try:
            main(["classify", "rows.csv", *options])
        except Fitted as fitted:
            return fitted.args
        raise ValueError(capsys.readouterr().err)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(run.BSSLClassifier, "fit", fit)
    return saved_and_read


def beside_noise(cells, name="v"):
    return {name: cells, "noise": NOISE, "label": LABELS}


def written(form, numbers=WEIGHTS):
    return [form.format(number) for number in numbers]


# ---- Rows ----


def test_a_label_spelled_like_its_column_is_not_the_header(read):
    spam = np.where(ROWS // 10 == 3, np.array(["ham", "spam"])[ROWS % 2], "")
    assert read({"a": NOISE, "spam": spam}, "--label", "spam", index=True)[1] == spam.tolist()
    with pytest.raises(ValueError, match="no column is named 'spam'"):
        read({"a": NOISE, "kind": spam}, "--label", "spam", index=True)


def test_the_centre_of_a_design_is_no_total(read):
    design = pd.DataFrame([*itertools.product([-1, 1], repeat=5), [0] * 5], columns=list("abcde"))
    assert len(read(design.assign(label=LABELS[:33]))[1]) == 33


def test_a_labeled_row_is_no_total(read):
    labels = [*LABELS, "Average"]
    assert read({"label": labels, "a": [*WEIGHTS, WEIGHTS.sum()]})[1] == labels


@pytest.mark.parametrize("names", [["Total", "mean", "Total Recall"], ["Total loss"] * 40])
def test_a_name_alone_makes_no_total(read, names):
    firms = [f"firm {chr(0x3B1 + row % 20)}" for row in ROWS]
    firms[11 : 11 + len(names)] = names
    assert len(read({"firm": firms, "year": 2024, "n": ROWS % 2, "label": LABELS})[1]) == N


@pytest.mark.parametrize("heading", ["{} Total", "Subtotal", "Zwischensumme", ""])
@pytest.mark.parametrize("is_above", [False, True])
def test_subtotals_and_their_total_are_left_out(read, heading, is_above):
    rows = []
    for name, part in zip(["North", "South", "East", "West"], np.split(ROWS, 4), strict=True):
        group = [[name, WEIGHTS[i], AMOUNTS[i], LABELS[i]] for i in part]
        total = [[heading.format(name), WEIGHTS[part].sum(), AMOUNTS[part].sum(), ""]]
        rows += total + group if is_above else group + total
    rows.append(["Grand Total", WEIGHTS.sum(), AMOUNTS.sum(), ""])
    assert WEIGHTS.tolist() in read(pd.DataFrame(rows, columns=["at", "n", "sold", "label"]))[0]


def test_units_a_mean_and_a_note_are_left_out(read):
    sites = ["", *np.resize(["east", "west"], N), "Average", "Source: survey 2024"]
    areas = ["m2", *WEIGHTS, round(WEIGHTS.mean(), 1), ""]
    columns, labels = read({"site": sites, "area": areas, "label": ["", *LABELS, "", ""]})
    assert WEIGHTS.tolist() in columns and labels == LABELS.tolist()


def test_a_total_of_one_column_beside_a_mean_of_another_is_left_out(read):
    table = {"n": [*WEIGHTS, WEIGHTS.sum()], "pay": [*AMOUNTS, AMOUNTS.mean()]}
    assert WEIGHTS.tolist() in read(table | {"label": [*LABELS, ""]})[0]


def test_a_surveys_second_header_and_a_note_among_the_labels_are_no_classes(read):
    table = {"label": ["Response", *LABELS, "Source: us"], "q": ["Response", *"ab" * 100, ""]}
    assert read(table)[1] == LABELS.tolist()


def test_rows_with_a_name_and_no_measurement_are_data(read):
    names = [f"{first}{last}" for first, last in itertools.product("abcdefghijklmno", repeat=2)]
    weights = ["", *WEIGHTS[2:], ""]
    table = {"first": names[:N], "last": names[-N:], "kg": weights, "label": np.roll(LABELS, 1)}
    assert len(read(table)[1]) == N


# ---- Numbers ----

NUMBERS = {
    **{
        form: (written(form), WEIGHTS)
        for form in ["{}kg", "{}°C", "{} years", "USD {}", "Rs.{}", "₹{}", "{}円", "{} m²", "{} кг"]
    },
    "one year and two years": ([f"{n} year{'s' * int(n != 1)}" for n in ROWS % 30], ROWS % 30),
    "every amount up to 30": (written("USD {}", ROWS % 30), ROWS % 30),
    "a zero without the unit": (["0.00", *written("${}", WEIGHTS[1:])], [0, *WEIGHTS[1:]]),
    "rupees of one length": (written("Rs.{}", AMOUNTS), AMOUNTS),
    "whole dollars": (written("${:,}", AMOUNTS), AMOUNTS),
    "a sign before the currency": ([f"{'-' * int(a < 0)}${abs(a):,}" for a in SIGNED], SIGNED),
    "a sign at the end": ([f"{abs(a)}{'-' * int(a < 0)}" for a in SIGNED], SIGNED),
    "accounts": (
        [" $1,200.50 ", " $(35.25)", "($4.00)", " $-   ", *written(" ${:,}.00 ", AMOUNTS[4:])],
        [1200.5, -35.25, -4, 0, *AMOUNTS[4:]],
    ),
    "accounts without a currency": ([" -   ", " (2)", *WEIGHTS[2:]], [0, -2, *WEIGHTS[2:]]),
    "a decimal comma of its own": ([str(a).replace(".", ",") for a in SIGNED], SIGNED),
    "sorted amounts": (np.sort(AMOUNTS), np.sort(AMOUNTS)),
    "steps of five": (5 * ROWS, 5 * ROWS),
}


@pytest.mark.parametrize("form", NUMBERS)
def test_numbers_are_read_in_the_ways_that_people_write_them(read, form):
    cells, numbers = NUMBERS[form]
    assert list(numbers) in read(beside_noise(cells))[0]


@pytest.mark.parametrize("name", ["Amount paid", "Price index", "Mach number", "Lines of code"])
def test_the_end_of_a_name_makes_no_identifier(read, name):
    assert AMOUNTS.tolist() in read(beside_noise(AMOUNTS, name))[0]


def test_only_the_first_column_is_an_index_for_having_no_name(read):
    table = pd.DataFrame({"": AMOUNTS, "label": LABELS}, index=ROWS % 120)
    assert read(table, index=True)[0] == [AMOUNTS.tolist()]


@pytest.mark.parametrize("stranger", ["unknown", "154 lb", "#DIV/0!"])
def test_text_never_turns_many_numbers_into_categories(read, stranger):
    cells = [*written("{}kg", ROWS[:150] % 30), *[stranger] * 50]
    with pytest.raises(ValueError, match=f"'{stranger}' in row 152, column 'v'.*--ignore"):
        read(beside_noise(cells))
    assert read(beside_noise(cells), "--ignore", "V")[0] == [NOISE.tolist()]


@pytest.mark.parametrize("separator", ",;\t")
def test_lists_of_choices_never_set_another_columns_decimal_mark(read, separator):
    lengths = (AMOUNTS // 10 / 1000).tolist()
    table = beside_noise(written("{:.3f}", lengths)) | {"picks": np.resize(["1,2", "2,3", "2"], N)}
    if separator == ",":
        assert lengths in read(table)[0]
    else:
        with pytest.raises(ValueError, match="column 'v', is ambiguous"):
            read(table, sep=separator)


def test_semicolons_settle_that_a_point_marks_thousands(read):
    cells = ["950", *(cell.replace(",", ".") for cell in written("{:,}", AMOUNTS[1:]))]
    assert read({"cost": cells, "label": LABELS}, sep=";")[0] == [[950, *AMOUNTS[1:]]]


@pytest.mark.parametrize("options", [[], ["--encoding", "cp1250"], ["--encoding", "mac_roman"]])
def test_a_wrong_encoding_loses_no_number(read, options):
    table = beside_noise(written("£{:.2f}", WEIGHTS / 4))
    assert (WEIGHTS / 4).tolist() in read(table, *options, encoding="cp1252")[0]


# ---- Codes and categories ----

CODES = {
    "phones": written("+44 7700 900{:03}", ROWS),
    "phones without spaces": written("+4477009{}", AMOUNTS),
    "phones with brackets": [f"({200 + row % 3}) 555-{row:04}" for row in ROWS],
    "tickets": [f"AB/{i} 77" if i % 4 == 0 else f"{30_000 + 37 * i}" for i in ROWS],
    "orders": written("ORD-{}", AMOUNTS // WEIGHTS),
    "customers": written("C{}", AMOUNTS),
    "padded codes of two lengths": ["tt00123456", *written("tt{:07}", AMOUNTS[1:])],
    "links": written("https://example.org/item/{}", AMOUNTS // WEIGHTS),
    "phones in threes": [f"+34 612 0{amount:_}".replace("_", " ") for amount in AMOUNTS],
    "files": written("{}.jpg", ROWS),
    "leading zeros": written("{:06}", AMOUNTS),
    "short dates": [f"{row % 28 + 1}-{['Jan', 'Feb'][row // 100]}" for row in ROWS],
}


@pytest.mark.parametrize("kind", CODES)
def test_codes_are_left_out(read, kind):
    assert read(beside_noise(CODES[kind]))[0] == [NOISE.tolist()]


@pytest.mark.parametrize(
    ("name", "categories"),
    [
        ("gene", ["AA", "Aa", "aa"]),
        ("store", written("Store {}", range(1, 21))),
        ("owner", ["1st owner", "2nd owner", "3rd owner"]),
        ("blood", ["A-", "A+", "O-"]),
        ("zip", ["36301", "35957", "40202"]),
        ("Has ID", ["yes", "no"]),
    ],
)
def test_categories_stay_categories(read, name, categories):
    (column,), _ = read({name: np.resize(categories, N), "label": LABELS})
    assert isinstance(column[0], str)
    assert np.array_equal(pd.factorize(np.array(column))[0], ROWS % len(categories))


@pytest.mark.parametrize("deleted", [[], ["novelty"], ["prediction"]])
def test_earlier_results_are_no_features_wherever_they_stand(read, deleted):
    results = {"confidence": ROWS / N, "prediction": LABELS[ROWS % 2], "novelty": WEIGHTS / 200}
    table = pd.DataFrame(results | {"a": NOISE, "label": LABELS, "comment": ""})
    assert read(table.drop(columns=deleted))[0] == [NOISE.tolist()]


def test_a_users_ratings_of_confidence_and_novelty_are_features(read):
    assert len(read({"confidence": ROWS % 5, "novelty": ROWS % 7, "label": LABELS})[0]) == 2


# ---- Options and hints ----


def test_a_label_column_lost_to_the_encoding_names_the_way_out(read):
    table = {"a": WEIGHTS, "espèce": LABELS}
    with pytest.raises(ValueError, match="read as cp1251; name another encoding with --encoding"):
        read(table, "--label", "espèce", "--encoding", "cp1251", encoding="cp1252")
    assert (
        read(table, "--label", "espèce", "--encoding", "cp1252", encoding="cp1252")[1][1] == "yes"
    )


def test_the_encoding_of_plain_ascii_is_never_blamed(read):
    with pytest.raises(ValueError, match="They are 'v', 'noise', 'label'$"):
        read(beside_noise(WEIGHTS), "--label", "kind")


@pytest.mark.parametrize("option", ["--ignore", "--encoding"])
def test_a_mistyped_option_is_refused(read, option):
    with pytest.raises(ValueError, match=f"(nosuch.*{option})|({option} nosuch)"):
        read(beside_noise(WEIGHTS), option, "nosuch")


def test_a_sep_line_is_obeyed(read):
    columns, _ = read(beside_noise(WEIGHTS), above="sep=:\r\n", sep=":", encoding="utf-8-sig")
    assert WEIGHTS.tolist() in columns

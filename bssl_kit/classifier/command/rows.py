"""Which of a sheet's rows are not data: totals, notes and a row of units."""

import re
from collections import Counter
from itertools import dropwhile

import numpy as np

from bssl_kit.classifier.labels import GAPS, fold
from bssl_ref import Array, require

TOTAL = re.compile(r"\b(grand |sub-?)?(totals?|totale|totaal|sum|summe|gesamt)\b:?")
SUMMARY = re.compile(rf"{TOTAL.pattern}|(average|mean|median):?")
TOLERANCE = 1e-3  # relative: a total may be rounded
MANY_TERMS = 20  # a sum of this many numbers is not met by chance
RECENT = 1000  # only this many of a sum's terms are looked at, which keeps long files quick
NEAR_MEAN = 0.1  # in standard deviations


def adds_up(row: Array, sums: Array) -> Array:
    return np.abs(row - sums) < TOLERANCE * np.abs(row)  # never true of a zero


class Rows:
    def __init__(self, typed: Array, values: Array, labels: Array) -> None:
        """typed and values are (rows, columns), and values is NaN where a cell is no number."""
        n_texts = np.array([len(set(typed[np.isnan(v), j])) for j, v in enumerate(values.T)])
        # A few numbers among many texts, as in "Source: survey 2024", make no column of numbers.
        self.is_numeric = np.sum(~np.isnan(values), axis=0) > n_texts
        self.is_regular = self.is_numeric | (2 * n_texts < len(typed))  # numbers, or categories
        values = np.where(self.is_numeric, values, np.nan)
        self.typed, self.values, self.is_number = typed, np.nan_to_num(values), ~np.isnan(values)
        self.counts = [Counter(typed[np.isnan(column), j]) for j, column in enumerate(values.T)]
        self.has_label = [not (name in GAPS or TOTAL.fullmatch(name)) for name in map(fold, labels)]

    def cells(self, i: int) -> list[tuple[str, int]]:
        """Each filled cell, and how often its column holds that text. A number counts as 0."""
        pairs = zip(self.typed[i], self.counts, strict=True)
        return [(fold(cell), counts[cell]) for cell, counts in pairs if fold(cell) not in GAPS]

    def is_total(self, i: int, sums: Array, recent: list[int]) -> bool:
        """It takes two of three signs: long sums, a heading, and sums in many of its columns."""
        row, terms = self.values[i], self.values[recent]
        is_headed = any(TOTAL.search(c) if n == 1 else TOTAL.fullmatch(c) for c, n in self.cells(i))
        is_sum = adds_up(row, sums)
        share = is_sum.sum() / np.count_nonzero(row)
        is_largest = np.abs(row) > (1 + TOLERANCE) * np.abs(terms).max(axis=0, initial=0)
        if np.count_nonzero(terms[:, is_sum & is_largest]) >= MANY_TERMS:
            return is_headed or share >= 0.5
        return is_headed and share > 0.5

    def without_totals(self, order: list[int]) -> list[int]:
        """Drop each row that adds up the rows since the last total, or all the rows before it."""
        kept: list[int] = []
        start, sums = 0, np.zeros((2, self.values.shape[1]))  # since the last total, and in all
        for i in order:
            could_be = not self.has_label[i] and adds_up(self.values[i], sums).any()
            if could_be and (
                self.is_total(i, sums[0], kept[max(start, len(kept) - RECENT) :])
                or self.is_total(i, sums[1], kept[-RECENT:])
            ):
                start, sums[0] = len(kept), 0
            else:
                kept.append(i)
                sums += self.values[i]
        return kept

    def is_note(self, i: int, at_foot: bool) -> bool:
        """Texts that no other row has, where numbers or categories belong, or alone at the foot."""
        counts = [n for _, n in self.cells(i)]
        is_misplaced = any(fold(cell) not in GAPS for cell in self.typed[i, self.is_regular])
        return set(counts) == {1} and (is_misplaced or (at_foot and len(counts) == 1))

    def is_summary(self, i: int) -> bool:
        is_headed = any(n == 1 and SUMMARY.fullmatch(cell) for cell, n in self.cells(i))
        return is_headed and not self.has_label[i]

    def find_data(self, row_numbers: Array) -> list[int]:
        """The positions of the rows of data. Units stand at the top, and notes at the foot."""
        kept = list(dropwhile(lambda i: self.is_note(i, at_foot=False), range(len(self.typed))))
        foot = []
        while kept and (self.is_note(kept[-1], at_foot=True) or self.is_summary(kept[-1])):
            foot.append(kept.pop())
        kept = self.without_totals(self.without_totals(kept)[::-1])[::-1]  # below, then above
        require(kept, "it has no rows of data")
        data = np.ma.masked_array(self.values[kept], ~self.is_number[kept])
        for i in foot:  # a firm may be called Total, so the heading alone is not enough
            row, fault = self.values[i], "is headed like a total but is none; delete it or label it"
            is_mean = np.abs(row - data.mean(axis=0)) < NEAR_MEAN * data.std(axis=0)
            fits = np.ma.filled(is_mean | adds_up(row, data.sum(axis=0)), False) & (row != 0)
            is_in_numbers = any(SUMMARY.fullmatch(fold(c)) for c in self.typed[i, self.is_numeric])
            require(fits.any() or is_in_numbers or not row.any(), f"row {row_numbers[i]} {fault}")
        return kept

"""A ' before text keeps a spreadsheet from running it as a formula."""

import re

FORMULA = r"""(?=[\s"]*[-+=@－＋＝＠]+[^-])"""
# A spreadsheet that expects another separator than the file's starts a cell after each of these.
START = r"(^|[,;\t|\r\n])"
HARMLESS = re.compile(r"\s*[-+][$€£¥₹]?[\d.,'’\s]+([eE][-+]?\d+)?[%$€£°]?( ?[a-z]{1,3})?\s*")


def guard(cell: str, separator: str) -> str:
    if HARMLESS.fullmatch(cell):  # a number with a sign
        return cell
    return re.sub(START + FORMULA, lambda at: at[0] if at[0] == separator else f"{at[0]}'", cell)


def unguard(cell: str) -> str:
    return re.sub(f"{START}'{FORMULA}", r"\1", cell)

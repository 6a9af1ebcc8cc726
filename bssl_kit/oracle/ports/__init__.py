"""assert_matches: make stored cases, and compare a port's results with them.

cases.py        the inputs of a case, and the reference's results for them
quadrature.py   the expected values that code with its own noise is compared with
compare.py      the first value that differs, and the mistake that reproduces it
judge.py        the verdict
"""

"""Read a loss as a formula: the weight that it puts on each of the reference's terms.

terms.py      each term's value and gradient, from the reference, with or without a mistake
claims.py     the weights that each of the user's results should have
fitting.py    the weights that the user's gradients show
factors.py    what those weights amount to
kl_parts.py   a closed-form KL with a wrong coefficient
searching.py  the natural weights that give a value, where there are no gradients
values.py     the verdict on a result from its value; gradients.py, from its gradients too
verdict.py    the verdict on a record; wording.py has its words
"""

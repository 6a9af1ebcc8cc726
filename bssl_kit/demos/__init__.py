"""The experiments behind `figures.py stein` and `figures.py active`. Each has run(seed)."""

"""check_outputs: read the arrays that a user recorded of their own networks."""

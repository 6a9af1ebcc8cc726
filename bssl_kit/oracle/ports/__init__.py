"""assert_matches: make stored cases, and compare a port's results with them."""

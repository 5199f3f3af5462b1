"""The results of `run`, `verify`, `bench` and `converge`: in the terminal, on a page and for CI."""

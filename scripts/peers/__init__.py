"""Other programs, as the live tests and the benchmark install, start and stop them."""

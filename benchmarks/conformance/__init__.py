"""Cases and checks that hold kernels to their references, for the tests and for a run on a card."""

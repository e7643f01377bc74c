"""Makes a decoder's step model, whose rows are the new tokens of many sequences.

Each row computes what the source computes for one token with its own cache. So the step model is
the source with the tokens as its batch, a length of 1, and paged attention.
"""

"""Follows the batch and the tokens through a model, to show what may be merged or left out."""

"""Makes a model serve texts, from the files that were published beside it."""

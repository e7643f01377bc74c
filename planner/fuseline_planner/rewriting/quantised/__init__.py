"""The patterns of quantised files, and the passes that put them where kernels can take them in."""

"""The semantic graph: what a model computes, apart from how its exporter spelled it."""

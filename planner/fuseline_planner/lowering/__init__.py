"""Writes the planned model: our operators for the applied partitions, source nodes for the rest."""

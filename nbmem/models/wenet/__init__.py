"""WeNet's Conformer and Transformer recognisers. Module names are those of its checkpoints."""

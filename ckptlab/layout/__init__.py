"""The geometry of checkpoints: tensors, regions, pieces and ranks. Pure numpy, with no I/O."""

"""torch.distributed.checkpoint (DCP): whole tensors, stored as chunks by the ranks that held them."""

"""Checkpoints that are folders, in the layout of `torch.distributed.checkpoint`."""

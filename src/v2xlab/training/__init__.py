"""The trainer, checkpoints, run directories and pretrained weights."""

"""`meta-rl` (Yuan et al., 2021): a DQN for the band, DDPG for the power, and meta-training."""

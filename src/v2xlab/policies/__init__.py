"""The `Policy` protocol, the rollout loop, heuristics, SPS and optimisers."""

"""The metrics of rankings and of click probabilities, and the baselines that they are shown beside."""

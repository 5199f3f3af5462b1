"""What all verifiers share: requests, targets, the worker pool, results and baselines."""

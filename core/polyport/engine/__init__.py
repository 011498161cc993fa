"""Continuous batching: the scheduler decides, the runner launches, and answers collect what comes back."""

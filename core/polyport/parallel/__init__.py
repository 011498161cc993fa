"""Several devices for one model: sharding it from outside, and keeping the ranks in step."""

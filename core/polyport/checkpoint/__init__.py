"""Reading a model from a folder or the hub. Nothing in a checkpoint is ever run."""

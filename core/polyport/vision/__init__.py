"""Images: reading them, and the towers that turn them into embeddings."""

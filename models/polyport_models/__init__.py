"""Model families. Each file is architecture only, with no word about devices."""

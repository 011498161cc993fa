"""An engine in a process of its own, and both ends of the line to it."""

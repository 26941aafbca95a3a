"""From what a format found to a checked catalog."""

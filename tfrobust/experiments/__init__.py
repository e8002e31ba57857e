"""From the options of a command to a plan, and from a plan to a trained and evaluated model."""

"""The deterministic part: the turn and its signals and queries."""

"""The data that the layers pass to each other. Nothing here does any I/O."""

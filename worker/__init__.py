"""The process that runs turns."""

"""The files are part of the checkpoint: snapshots around each call, and what can be done with them.

`recording` takes them, `history` answers diff, undo, apply and retry, `copies` keeps isolated conversations' files, and
`collecting` deletes what nothing needs. Below those, `objects`, `trees`, `scanning`, `merging` and `disk` know nothing
of turns. All of it blocks, so it runs in a thread.
"""

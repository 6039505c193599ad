"""Every effect of a turn: the model call, the tool call and the bookkeeping."""

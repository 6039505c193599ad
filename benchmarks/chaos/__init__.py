"""Turns whose tools append to a ledger, under random faults, with the invariants checked from the outside."""

"""The operations that write to an experiment's log."""

"""State derived from the log: the model replica, the report aggregates and their snapshots."""

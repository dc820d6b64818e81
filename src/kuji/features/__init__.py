"""Converts named context fields and arm attributes to the engine's arrays."""

"""The dashboard: a public shell whose script fetches HTML with the admin key."""

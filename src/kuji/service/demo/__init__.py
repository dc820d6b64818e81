"""`kuji serve --demo`: an experiment, its simulated traffic, and an example page."""

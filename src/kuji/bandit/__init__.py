"""The in-memory learner: `Bandit` for users, and `BanditRuntime` for the layers above."""

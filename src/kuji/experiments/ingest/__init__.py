"""Tables of recipients, rewards and history, validated before any of it is stored."""

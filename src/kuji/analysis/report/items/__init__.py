"""Reports for logs with slots, with changing candidates, or with too many arms to compare all pairs."""

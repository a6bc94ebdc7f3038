"""Takes a ledger range from a source to committed rows. Knows nothing of Dagster or Flask."""

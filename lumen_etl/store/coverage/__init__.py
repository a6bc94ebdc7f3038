"""Records which ledgers each table holds, which are wanted, and which were rewritten."""

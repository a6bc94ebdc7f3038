"""PostgreSQL: schema, coverage, bulk writes and reads."""

"""What contracts say about themselves: specs, and what can be done with one. No database and no network."""

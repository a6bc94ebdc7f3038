"""Works with contracts' interfaces, which declare their functions, events and types. It uses no database or network."""

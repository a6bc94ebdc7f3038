"""Locators, the compact indexes that map a transaction hash, topic or address to the ledgers that hold it."""

"""Finds and decodes contract data in ledger XDR without building objects for the rest."""

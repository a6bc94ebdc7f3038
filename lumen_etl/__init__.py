"""Stellar and Soroban contract data into PostgreSQL."""

__version__ = "0.4.0"

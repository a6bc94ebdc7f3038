"""Stellar and Soroban contract data into PostgreSQL."""

__version__ = "0.1.0"

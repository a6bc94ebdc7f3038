"""Provides helpers for HTTP and for object stores, such as S3."""

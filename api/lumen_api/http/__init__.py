"""Holds what all routes share: parameters, replies, errors and the OpenAPI document."""

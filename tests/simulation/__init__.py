"""Runs the services through random faults, and compares what they leave with a clean run."""

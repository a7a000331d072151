"""Keeps the database true to the agents, and Placement true to the database."""

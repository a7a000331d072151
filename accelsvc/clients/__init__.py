"""Placement and Nova over keystoneauth1."""

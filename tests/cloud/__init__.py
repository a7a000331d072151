"""A small real OpenStack on loopback, and the tests that need one. Start at `cloud.Cloud`."""

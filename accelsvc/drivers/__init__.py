"""Sysfs and a rule in, a device out. `base` is the interface."""

"""The OpenStack accelerator service."""

__version__ = "1.0.0"

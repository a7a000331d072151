"""The accelerator API, versions 2.0 to 2.4."""

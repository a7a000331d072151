"""The service on each compute host. It has no database and no cloud credentials."""

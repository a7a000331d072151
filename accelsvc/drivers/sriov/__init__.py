"""Enabling and removing a card's VFs, whichever driver offers it."""

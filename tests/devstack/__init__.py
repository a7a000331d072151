"""The devstack plugin and the systemd units. DEVSTACK_DIR names the checkout of devstack to test with."""

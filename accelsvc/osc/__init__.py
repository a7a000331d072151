"""The OpenStackClient plugin: commands for API 2.4, beside the stock `openstack accelerator` ones."""

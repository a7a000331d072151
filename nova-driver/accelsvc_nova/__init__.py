"""What `compute_driver = accelsvc.LibvirtDriver` runs inside nova-compute."""

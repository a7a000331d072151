#!/bin/bash
# Devstack sources this once for each phase of stack.sh, unstack.sh and clean.sh.

# shellcheck source=devstack/lib/accelsvc
source "$ACCELSVC_DIR/devstack/lib/accelsvc"
# shellcheck source=devstack/lib/devices
source "$ACCELSVC_DIR/devstack/lib/devices"
# shellcheck source=devstack/lib/nova
source "$ACCELSVC_DIR/devstack/lib/nova"

case "$1 ${2:-}" in
    "stack pre-install")
        check_accelsvc_settings
        ;;
    "stack install")
        echo_summary "Installing accelsvc"
        install_accelsvc
        ;;
    "stack post-config")
        echo_summary "Configuring accelsvc"
        configure_accelsvc
        ;;
    "stack extra")
        # By now local.conf's own options are merged, and Placement and Nova run.
        echo_summary "Starting accelsvc"
        init_accelsvc
        start_accelsvc
        ;;
    "stack test-config")
        configure_accelsvc_tempest
        ;;
    "unstack ")
        stop_accelsvc
        ;;
    "clean ")
        cleanup_accelsvc
        ;;
esac

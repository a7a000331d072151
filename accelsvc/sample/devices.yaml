version: 1
devices:
  - driver: mdev
    match: {parent: mtty}
    type: mtty-1
  - driver: mdev
    match: {parent: mdpy}
    type: mdpy-vga
  - driver: nvidia
    match: {address: "0000:3b:00.0"}
    type: T4-2Q
  - driver: nvidia
    match: {address: "0000:af:00.0"}
    pool: {types: [T4-2Q, T4-4Q, T4-8Q]}
  - driver: pci
    match: {vendor_id: 10ee, product_id: 5004}

// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
/*
 * A VFIO variant driver that adds nothing to the core. It takes a function whose driver_override names it.
 *
 * libvirt leaves a function that is on vfio-pci where it is, managed or not, so only another driver shows the
 * difference. libvirt 9.0 is older than variant drivers, and takes an unmanaged function only from a driver with one
 * of three names. Hence "pciback", whose real owner loads only under Xen.
 */
#include <linux/module.h>
#include <linux/vfio_pci_core.h>

static int variant_open(struct vfio_device *device)
{
	struct vfio_pci_core_device *core = container_of(device, struct vfio_pci_core_device, vdev);
	int error = vfio_pci_core_enable(core);

	if (!error)
		vfio_pci_core_finish_enable(core);
	return error;
}

static const struct vfio_device_ops variant_ops = {
	.name = "vfio-variant",
	.init = vfio_pci_core_init_dev,
	.release = vfio_pci_core_release_dev,
	.open_device = variant_open,
	.close_device = vfio_pci_core_close_device,
	.ioctl = vfio_pci_core_ioctl,
	.read = vfio_pci_core_read,
	.write = vfio_pci_core_write,
	.mmap = vfio_pci_core_mmap,
	.request = vfio_pci_core_request,
	.match = vfio_pci_core_match,
};

static int variant_probe(struct pci_dev *function, const struct pci_device_id *id)
{
	struct vfio_pci_core_device *core = vfio_alloc_device(vfio_pci_core_device, vdev, &function->dev, &variant_ops);
	int error;

	if (IS_ERR(core))
		return PTR_ERR(core);
	pci_set_drvdata(function, core);
	error = vfio_pci_core_register_device(core);
	if (error)
		vfio_put_device(&core->vdev);
	return error;
}

static void variant_remove(struct pci_dev *function)
{
	struct vfio_pci_core_device *core = pci_get_drvdata(function);

	vfio_pci_core_unregister_device(core);
	vfio_put_device(&core->vdev);
}

static struct pci_driver variant_driver = {
	.name = "pciback",
	.probe = variant_probe,
	.remove = variant_remove,
	.driver_managed_dma = true,
};
module_pci_driver(variant_driver);

MODULE_LICENSE("GPL"); /* the core exports its functions to no other module */

//! Whether a PCI device is ready for DPDK, whose own complaints would not say why it is not.

use std::fs;
use std::path::{Path, PathBuf};

use super::spec::DeviceSpec;
use crate::Error;

/// Kernel drivers that share their NIC with DPDK, and so stay bound.
const SHARING: [&str; 3] = ["mlx4_core", "mlx5_core", "mana"];

/// Where DPDK looks for devices.
pub(super) fn devices() -> PathBuf {
    std::env::var_os("SYSFS_PCI_DEVICES").unwrap_or("/sys/bus/pci/devices".into()).into()
}

pub(super) fn check(spec: &DeviceSpec, devices: &Path, has_huge_pages: bool) -> Result<(), Error> {
    const LIST: &str = "`dpdk-devbind.py --status-dev net` lists the NICs";
    let device = devices.join(&spec.name);
    let class = fs::read_to_string(device.join("class"))
        .map_err(|_| spec.refuse("there is no such PCI device", LIST))?;
    if !class.starts_with("0x02") {
        return Err(spec.refuse("that PCI device is not a NIC", LIST));
    }
    let bind = format!("run `modprobe vfio-pci` and `dpdk-devbind.py --bind vfio-pci {}`", spec.name);
    let driver = fs::read_link(device.join("driver")).unwrap_or_default();
    let has_iommu = match driver.file_name().and_then(|name| name.to_str()) {
        None => return Err(spec.refuse("it is bound to no driver", bind)),
        Some("vfio-pci") => {
            !fs::read_to_string(device.join("iommu_group/name")).is_ok_and(|name| name.contains("noiommu"))
        }
        Some("uio_pci_generic" | "igb_uio") => false,
        Some(name) if SHARING.contains(&name) => return Ok(()),
        Some(name) => {
            let cause = format!("it is bound to the kernel's driver {name}");
            return Err(spec.refuse(cause, format!("if the host can do without it, {bind}")));
        }
    };
    if has_iommu || has_huge_pages {
        return Ok(());
    }
    let size = super::buffers::mebibytes_needed(spec);
    let remedy =
        format!("run `dpdk-hugepages.py --setup {size}M`, or turn the IOMMU on and bind it to vfio-pci");
    Err(spec.refuse("with no IOMMU it needs huge pages, and too few are free", remedy))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(driver: &str, group: &str, has_huge_pages: bool) -> Result<(), String> {
        let devices = tempfile::tempdir().unwrap();
        let device = devices.path().join("0000:3b:00.1");
        fs::create_dir_all(device.join("iommu_group")).unwrap();
        fs::write(device.join("class"), "0x020000\n").unwrap();
        fs::write(device.join("iommu_group/name"), group).unwrap();
        std::os::unix::fs::symlink(format!("../../drivers/{driver}"), device.join("driver")).unwrap();
        check(&DeviceSpec::new("3B:00.1", 1), devices.path(), has_huge_pages)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn huge_pages_are_needed_only_without_an_iommu() {
        for (driver, group) in [("uio_pci_generic", ""), ("vfio-pci", "vfio-noiommu\n")] {
            assert!(verdict(driver, group, false).unwrap_err().contains("dpdk-hugepages.py --setup"));
            assert_eq!(verdict(driver, group, true), Ok(()));
        }
        assert_eq!([verdict("vfio-pci", "", false), verdict("mlx5_core", "", false)], [Ok(()), Ok(())]);
    }
}

//! DPDK's environment, which starts once in a process, and the devices in it.

use std::ffi::{CString, c_int};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tasio_dpdk_sys as sys;

use super::spec::{DeviceSpec, DriverKind};
use super::{buffers, check, log, pci};
use crate::Error;

/// Ordinary memory is reserved at the start, and costs nothing until it is touched or a NIC pins it.
const MIN_UNPINNED_MEBIBYTES: usize = 1024;

/// Whether DPDK has started.
static STARTED: Mutex<bool> = Mutex::new(false);

/// Keeps other threads from adding or closing a port.
pub(super) fn lock() -> MutexGuard<'static, bool> {
    STARTED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Checks that the device can be opened, and starts DPDK if it has not started.
pub(super) fn prepare(spec: &DeviceSpec) -> Result<(), Error> {
    let mut started = lock();
    let huge = has_huge_pages(buffers::mebibytes_needed(spec));
    if spec.driver == DriverKind::Pci {
        pci::check(spec, &pci::devices(), huge)?;
    }
    if !*started {
        start(spec, huge)?;
        *started = true;
    }
    Ok(())
}

/// Adds a device to DPDK, and returns its port. [`prepare`] must have been called for it.
pub(super) fn attach(spec: &DeviceSpec) -> Result<u16, Error> {
    let _lock = lock();
    let text = |text: &str| CString::new(text).map_err(|_| spec.refuse("it holds a NUL", "take that out"));
    let name = text(&spec.name)?;
    let arguments = text(&spec.arguments())?;
    let is_pci = spec.driver == DriverKind::Pci;
    // SAFETY: DPDK has started, and only reads the string.
    let find = || unsafe { sys::tasio_find_port(name.as_ptr()) };
    // A NIC that DPDK was started for is there already.
    if is_pci && let Ok(port) = find().try_into() {
        return Ok(port);
    }
    log::clear();
    let bus = if is_pci { c"pci" } else { c"vdev" };
    // SAFETY: DPDK has started, and it copies the strings.
    let result = unsafe { sys::rte_eal_hotplug_add(bus.as_ptr(), name.as_ptr(), arguments.as_ptr()) };
    check(result)
        .and_then(|()| find().try_into().map_err(|_| -libc::ENODEV))
        .map_err(|error| explain_absence(spec, error))
}

fn explain_absence(spec: &DeviceSpec, result: c_int) -> Error {
    let remedy = match spec.driver {
        DriverKind::Pci => {
            "check that this NIC's librte-net package is installed, that /dev/vfio may be opened, and that \
             no other process has the NIC"
        }
        _ if result == -libc::EFAULT => {
            let remedy = "give an address like 0000:3b:00.0, or a virtual device like net_af_packet0,iface=eth0 whose \
                          librte-net package is installed";
            return spec.refuse("it is no PCI address, and DPDK has no driver of that name", remedy);
        }
        DriverKind::AfPacket => "check its arguments; it needs CAP_NET_RAW",
        DriverKind::Tap => "check its arguments; it needs CAP_NET_ADMIN",
        DriverKind::Memif => "check its arguments, and that its socket has no other server",
        _ => "check its arguments against DPDK's guide to the driver",
    };
    spec.refuse(log::explain(result), remedy)
}

/// Tests by mapping the pages, since a cgroup may forbid those that the machine has.
fn has_huge_pages(mebibytes: usize) -> bool {
    [(MapFlags::HUGE_2MB, 2), (MapFlags::HUGE_1GB, 1024)].into_iter().any(|(size, page)| {
        let len = mebibytes.next_multiple_of(page) << 20;
        let flags = MapFlags::PRIVATE | MapFlags::HUGETLB;
        // SAFETY: the mapping is new, and nothing else learns of it.
        unsafe {
            mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ | ProtFlags::WRITE, flags | size)
                .is_ok_and(|pages| {
                    madvise(pages, len, Advice::LinuxPopulateWrite).and(munmap(pages, len)).is_ok()
                })
        }
    })
}

fn arguments(spec: &DeviceSpec, huge: bool, cpus: &CpuSet) -> Vec<String> {
    let cpus =
        Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).map(|cpu| cpu.to_string()));
    // One lcore, which is the calling thread where it is. DPDK's own threads keep to the same CPUs.
    let mut line = format!("tasio --lcores 0@({}) --no-telemetry --log-level *:error", cpus.join(","));
    let min = if spec.driver == DriverKind::Pci { 0 } else { MIN_UNPINNED_MEBIBYTES };
    // Neither set of flags leaves a file behind, or clashes with another DPDK program's files.
    let without_huge =
        format!(" --no-huge --no-shconf --iova-mode va -m {}", buffers::mebibytes_needed(spec).max(min));
    line += if huge { " --in-memory --single-file-segments" } else { &without_huge };
    // On Hyper-V this driver would otherwise take over interfaces that nobody named.
    if Path::new("/sys/bus/vmbus/devices").read_dir().is_ok_and(|mut devices| devices.next().is_some()) {
        line += " --vdev net_vdev_netvsc,ignore=1";
    }
    let devices = match spec.driver {
        DriverKind::Pci => format!("--allow={},{}", spec.name, spec.arguments()),
        _ => "--no-pci".into(),
    };
    line.split(' ').map(String::from).chain([devices]).collect()
}

fn start(spec: &DeviceSpec, huge: bool) -> Result<(), Error> {
    const REMEDY: &str = "check the limits on memory, locked memory and descriptors";
    let cpus = sched_getaffinity(None).map_err(|error| spec.refuse(error, REMEDY))?;
    let words = arguments(spec, huge, &cpus).into_iter().filter_map(|word| CString::new(word).ok());
    // DPDK may keep pointers to these.
    let words = Vec::from_iter(words.map(CString::into_raw).chain([std::ptr::null_mut()])).leak();
    log::capture();
    // SAFETY: these are C strings that are never freed, and a null. The caller's lock makes this the only call.
    let result = unsafe { sys::rte_eal_init((words.len() - 1).try_into().unwrap_or(0), words.as_mut_ptr()) };
    let failure = (result < 0).then(|| log::explain(-sys::tasio_errno()));
    sched_setaffinity(None, &cpus).map_err(|error| spec.refuse(error, REMEDY))?;
    failure.map_or(Ok(()), |cause| Err(spec.refuse(cause, REMEDY)))
}

/// Gives the calling thread its own cache of buffers, without which each would cost an atomic operation.
/// DPDK must have started.
#[inline]
pub(super) fn register_thread() {
    struct Registration(bool);

    impl Drop for Registration {
        fn drop(&mut self) {
            if self.0 {
                // SAFETY: this thread was registered. The next thread to register takes over its caches.
                unsafe { sys::rte_thread_unregister() };
            }
        }
    }

    thread_local! {
        // SAFETY: it changes only this thread's own state, and before DPDK's start it fails.
        static REGISTRATION: Registration = Registration(unsafe { sys::tasio_register_thread() });
    }
    let _ = REGISTRATION.try_with(|_| ());
}

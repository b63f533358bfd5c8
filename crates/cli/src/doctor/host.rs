//! The installation, the service, and what the kernel allows this user.

use std::fs;
use std::os::fd::AsFd;
use std::process::{Command, Stdio};

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use serde_json::Value;
use tasio_control::discovery;
use tasio_watch::Observer;

use super::{Finding, fine, note, problem};
use crate::libraries::{self, SOCKETS, ZIO};
use crate::{autostart, executable, reservation};

/// With fewer, a busy service turns clients away.
const AMPLE_DESCRIPTORS: u64 = 16_384;

/// What AF_XDP locks for four queues.
const AMPLE_LOCKED: u64 = 64 << 20;

/// The least address space with which the socket library turns itself on.
pub(super) const MIN_ADDRESS_SPACE: u64 = 1 << 40;

pub(super) fn has(capability: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|held| held.effective.contains(capability))
}

/// Checks that the libraries load, by preloading them into a copy of this command. Also returns that process's report.
pub(super) fn libraries() -> (Finding, Option<Value>) {
    let (zio, sockets) = match libraries::find(ZIO).and_then(|zio| Ok((zio, libraries::find(SOCKETS)?))) {
        Ok(paths) => paths,
        Err(error) => return (problem(error.fault(), error.remedy()), None),
    };
    let run = || {
        let mut command = Command::new(executable::path()?);
        command.arg("--version").env("LD_PRELOAD", format!("{}:{}", zio.display(), sockets.display()));
        let report = tempfile::NamedTempFile::new()?;
        let output = command.env("TASIO_REPORT", report.path()).stdin(Stdio::null()).output()?;
        let complaint = || std::io::Error::other(String::from_utf8_lossy(&output.stderr).trim());
        serde_json::from_slice(&fs::read(report)?).map_err(|_| complaint())
    };
    let remedy = "install tasio again, built for this system";
    match run() {
        Ok(report) => (fine(format!("they load, from {}", zio.with_file_name("").display())), Some(report)),
        Err(error) => (problem(format!("they do not load: {error}"), remedy), None),
    }
}

/// Checks the running service. Also returns its totals, or null.
pub(super) fn service() -> (Vec<Finding>, Value) {
    let Ok(service) = Observer::find() else {
        if let Some(socket) = autostart::awaited_socket() {
            let place = socket.display();
            let text = format!("the one at {place} is not running, and programs use the kernel until it is");
            let marker = reservation::marker_of(&socket);
            let mut remedy = String::from("start it, as with `systemctl start tasio`");
            if marker.exists() {
                remedy += &format!(", or remove {} if it is gone for good", marker.display());
            }
            return (vec![note(text, remedy)], Value::Null);
        }
        let text = "none is running: `tasio run` starts one that joins programs on this host";
        let remedy = "for other hosts, run `sudo tasio serve --device xdp:IFACE`, or `systemctl start tasio`";
        return (vec![note(text, remedy)], Value::Null);
    };
    let place = service.path.display();
    let fault = discovery::connect(&service.path)
        .ok()
        .and_then(|socket| autostart::check(socket.as_fd(), &service.path).err());
    let totals = match fault.map_or_else(|| service.totals().map_err(|_| "does not answer"), Err) {
        Ok(totals) => totals,
        Err(fault) => {
            let remedy = "restart it from this installation, or set TASIO_SOCKET to another path";
            return (vec![problem(format!("the one at {place} {fault}"), remedy)], Value::Null);
        }
    };
    let namespace = if service.shares_pids(&totals["pid"]) { "" } else { " of another pid namespace" };
    let running = format!("pid {}{namespace} answers at {place}", totals["pid"]);
    let mut findings = vec![match totals["device"].as_str() {
        _ if totals["draining"] == true => {
            note(format!("{running}, and is stopping"), "start it again once it has")
        }
        Some(device) => fine(format!("{running}, on {device}")),
        None => note(
            format!("{running}, with no device: it joins only programs on this host"),
            "for other hosts, restart it with `--device xdp:IFACE`, or that key in its file",
        ),
    }];
    if totals["switched_off"] == true {
        let text = "it is switched off, so your connections stay on the kernel";
        findings.push(note(text, "run `tasio on`, as root if root switched it off"));
    }
    let remarks = |key: &str| {
        let lines = totals[key].as_array().into_iter().flatten().filter_map(Value::as_str);
        lines.map(|line| line.trim_end_matches(')').split_once(" (").unwrap_or((line, "see its log")))
    };
    findings.extend(remarks("warnings").map(|(text, remedy)| problem(text, remedy)));
    findings.extend(remarks("advice").map(|(text, remedy)| note(text, remedy)));
    for (resource, count) in totals["limits_reached"].as_object().into_iter().flatten() {
        let remedy = "raise [limits] in its file or, for descriptors and ports, its LimitNOFILE";
        findings.push(note(format!("it has refused {resource} {count} times"), remedy));
    }
    (findings, totals)
}

/// Whether zIO can use userfaultfd, according to its own report.
pub(super) fn userfaultfd(report: &Value) -> Finding {
    let Some(reason) = report["zio"]["off"].as_str() else {
        return fine("zIO can skip large copies for this user");
    };
    let (cause, need) = reason.split_once(": ").unwrap_or((reason, reason));
    let remedy = if need.contains("/dev/userfaultfd") {
        let user = rustix::process::geteuid().as_raw();
        format!("run `sudo setfacl -m u:{user}:rw /dev/userfaultfd`, or give the program CAP_SYS_PTRACE")
    } else {
        need.into()
    };
    note(format!("zIO will make every copy, as {cause}"), remedy)
}

pub(super) fn limits() -> Vec<Finding> {
    let under = |limit: Option<u64>, ample| limit.filter(|&limit| limit < ample);
    let mut findings = Vec::new();
    if let Some(limit) = under(getrlimit(Resource::Nofile).maximum, AMPLE_DESCRIPTORS) {
        let text = format!("a service started here could have only {limit} descriptors");
        findings.push(note(text, "raise `nofile` in /etc/security/limits.conf, or set LimitNOFILE=1048576"));
    }
    let locked = under(getrlimit(Resource::Memlock).current, AMPLE_LOCKED);
    if let Some(limit) = locked.filter(|_| !has(CapabilitySet::IPC_LOCK)) {
        let text = format!("AF_XDP's buffers would shrink to fit {} KiB of locked memory", limit >> 10);
        findings.push(note(text, "give the service CAP_IPC_LOCK, or `ulimit -l unlimited`"));
    }
    if under(getrlimit(Resource::As).current, MIN_ADDRESS_SPACE).is_some() {
        let text = "the address space is limited, so programs started here keep to the kernel";
        findings.push(problem(text, "run them after `ulimit -v unlimited`"));
    }
    if findings.is_empty() {
        findings.push(fine("descriptors, locked memory and address space are ample"));
    }
    findings
}

pub(super) fn dpdk() -> Vec<Finding> {
    if !cfg!(feature = "dpdk") {
        let text = "this build has none; AF_XDP does not need it";
        return vec![note(text, "to use it, build with `--features dpdk`")];
    }
    let entries = |path: &str| fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_bound_nic = |device: &std::path::PathBuf| {
        let drivers = ["vfio-pci", "uio_pci_generic", "igb_uio", "mlx4_core", "mlx5_core"];
        fs::read_to_string(device.join("class")).is_ok_and(|class| class.starts_with("0x02"))
            && fs::read_link(device.join("driver"))
                .is_ok_and(|link| drivers.iter().any(|name| link.ends_with(name)))
    };
    let nics = entries("/sys/bus/pci/devices").filter(is_bound_nic);
    let nics = Vec::from_iter(nics.filter_map(|device| Some(device.file_name()?.to_str()?.to_owned())));
    let has_huge_pages = entries("/sys/kernel/mm/hugepages")
        .any(|size| fs::read_to_string(size.join("free_hugepages")).is_ok_and(|free| free.trim() != "0"));
    let mut findings = vec![if nics.is_empty() {
        let remedy = "run `modprobe vfio-pci` and `dpdk-devbind.py --bind vfio-pci ADDRESS`";
        note("no NIC is bound for it", remedy)
    } else {
        fine(format!("it can drive {}", nics.join(", ")))
    }];
    if !has_huge_pages && entries("/sys/kernel/iommu_groups").next().is_none() {
        let text = "there is no IOMMU and no free huge page, and a NIC needs one or the other";
        findings.push(note(text, "run `dpdk-hugepages.py --setup 512M`, or turn the IOMMU on"));
    }
    findings
}

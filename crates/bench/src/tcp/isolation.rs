//! What keeps a machine's services apart: users, sessions, and network namespaces on a bridge.

use std::io;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use rustix::process::{Gid, Uid, getpgrp, setpgid, setsid};
use rustix::thread::{UnshareFlags, set_thread_gid, set_thread_groups, set_thread_uid, unshare_unsafe};
use tasio_rig::{Namespace, run_tool};

use super::testbed::Side;

/// The user and group ids, by [`Side`]. The server is `nobody`, because PostgreSQL's user must have a name.
const USERS: [u32; 2] = [65534, 65533];

pub(super) fn give_to_server(folder: &Path) -> io::Result<()> {
    chown(folder, Some(USERS[Side::Server as usize]), None)
}

/// Makes a command start in a session of its own, which Linux's autogroup scheduling makes a group, and as the user
/// of the side `owner`. `Command::uid` would drop root too early to enter a namespace.
pub(super) fn detach(command: &mut Command, owner: Option<Side>) {
    let our_group = getpgrp();
    let prepare = move || {
        // The leader of a process group cannot start a session. The session makes it a leader again.
        setpgid(None, Some(our_group))?;
        setsid()?;
        // SAFETY: only the IPC namespace is unshared. It frees the System V memory that a killed PostgreSQL leaves.
        unsafe { unshare_unsafe(UnshareFlags::NEWIPC) }?;
        if let Some(id) = owner.map(|side| USERS[side as usize]) {
            set_thread_groups(&[])?;
            set_thread_gid(Gid::from_raw(id))?;
            set_thread_uid(Uid::from_raw(id))?;
        }
        Ok(())
    };
    // SAFETY: the closure makes system calls and nothing else.
    unsafe { command.pre_exec(prepare) };
}

/// Joins each container to a bridge in `outside`. Its end is `eth0`, with one of the addresses in a /24.
pub(super) fn bridge(outside: &Namespace, containers: [&Namespace; 2], addresses: [&str; 2]) -> Result<()> {
    let ip = |namespace: &Namespace, line: &str| {
        let mut command = Command::new("ip");
        namespace.confine(command.args(line.split(' ')));
        run_tool(&mut command)
    };
    ip(outside, "link add br0 up type bridge")?;
    for (container, address) in containers.into_iter().zip(addresses) {
        ip(outside, &format!("link add up master br0 type veth peer name eth0 netns {}", container.path()))?;
        ip(container, &format!("address add {address}/24 dev eth0"))?;
        ip(container, "link set eth0 up")?;
    }
    Ok(())
}

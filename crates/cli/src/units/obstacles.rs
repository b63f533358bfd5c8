//! What would make a unit start, and silently run without tasio.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tasio_control::discovery::SYSTEM_SOCKET;
use tasio_interpose::seccomp::calls;
use tasio_service::Error;

use super::unit::Unit;
use crate::preload_check::ElfProgram;

/// What `SystemCallErrorNumber` is where a forbidden call kills.
const KILLS: [&str; 4] = ["", "0", "2147483646", "kill"];

pub(super) fn check(unit: &Unit, libraries: &[PathBuf]) -> Result<(), Error> {
    const BY_HAND: &str = "put `tasio run --` before its command instead";
    if unit.name == "tasio.service" {
        return Err(unit.refusal("it is tasio's own service", "name the program's unit"));
    } else if unit.has("RootDirectory") || unit.has("RootImage") {
        return Err(
            unit.refusal("it has a root of its own", "mount tasio and /run/tasio there, as for a container")
        );
    } else if unit.list("UnsetEnvironment").iter().any(|name| name == "LD_PRELOAD") {
        return Err(unit.refusal("it unsets LD_PRELOAD", BY_HAND));
    }
    let sets_preload = |file: &&str| {
        let text = std::fs::read(file).unwrap_or_default();
        text.split(|&byte| byte == b'\n').any(|line| line.trim_ascii_start().starts_with(b"LD_PRELOAD="))
    };
    let mut files = unit.all("EnvironmentFiles").filter_map(|entry| Some(entry.rsplit_once(" (")?.0));
    if let Some(file) = files.find(sets_preload) {
        let remedy = "move that line to `Environment=`, with `systemctl edit`";
        return Err(unit.refusal(format!("{file} sets LD_PRELOAD, which would override tasio's"), remedy));
    }
    let command =
        unit.get("ExecStart").strip_prefix("{ path=").and_then(|rest| Some(rest.split_once(" ; ")?.0));
    if let Some((path, obstacle)) =
        command.and_then(|path| Some((path, ElfProgram::read(path.as_ref())?.obstacle?)))
    {
        return Err(unit.refusal(format!("{path} cannot gain: it {}", obstacle.explain()), obstacle.remedy()));
    }
    check_filters(unit).and_then(|()| check_paths(unit, libraries))
}

/// Whether a list of what is allowed, or after `~` of what is not, forbids this.
fn forbids(list: &str, name: &str) -> bool {
    let has = |list: &str| list.split(' ').any(|item| item == name);
    list.strip_prefix('~').map_or(!list.is_empty() && !has(list), has)
}

fn check_filters(unit: &Unit) -> Result<(), Error> {
    if forbids(unit.get("RestrictAddressFamilies"), "AF_UNIX") {
        let remedy = "add that to RestrictAddressFamilies=, with `systemctl edit`";
        return Err(unit.refusal("it may not reach the service through AF_UNIX", remedy));
    }
    let needed = calls::COMMON.iter().chain(calls::SOCKETS).map(calls::Call::name);
    let mut forbidden = Vec::from_iter(needed.filter(|name| forbids(unit.get("SystemCallFilter"), name)));
    forbidden.dedup();
    if forbidden.is_empty() || !KILLS.contains(&unit.get("SystemCallErrorNumber")) {
        return Ok(());
    }
    let cause = format!("its filter kills for {}, which the library needs", forbidden.join(" "));
    Err(unit.refusal(cause, "add that to SystemCallFilter=, with `systemctl edit`"))
}

fn check_paths(unit: &Unit, libraries: &[PathBuf]) -> Result<(), Error> {
    let paths = |settings: [&str; 2]| {
        let items = settings.into_iter().flat_map(|setting| unit.list(setting));
        Vec::from_iter(
            items.flat_map(|item| item.trim_start_matches(['-', '+']).split(':').next().map(PathBuf::from)),
        )
    };
    let [hidden, shown] =
        [["InaccessiblePaths", "TemporaryFileSystem"], ["BindPaths", "BindReadOnlyPaths"]].map(paths);
    let needed = libraries.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_SOCKET)]);
    for path in needed.filter(|path| !shown.iter().any(|place| path.starts_with(place))) {
        if let Some(place) = hidden.iter().find(|place| path.starts_with(place)) {
            let remedy = format!("let it see {}, with `systemctl edit`", path.with_file_name("").display());
            return Err(unit.refusal(format!("its sandbox hides {}", place.display()), remedy));
        }
    }
    let hidden = [("ProtectHome", ["/home", "/root"]), ("PrivateTmp", ["/tmp", "/var/tmp"])];
    let hidden =
        hidden.into_iter().filter(|(setting, _)| unit.has(setting) && unit.get(setting) != "read-only");
    let hidden = Vec::from_iter(hidden.flat_map(|(_, places)| places));
    let is_closed = |place: &Path| {
        hidden.iter().any(|hidden| place == Path::new(hidden))
            || place.metadata().is_ok_and(|found| {
                found.permissions().mode() & if found.is_dir() { 0o001 } else { 0o004 } == 0
            })
    };
    libraries.iter().flat_map(|library| library.ancestors()).find(|place| is_closed(place)).map_or(
        Ok(()),
        |place| {
            let cause = format!("its processes could not load the libraries from {}", place.display());
            Err(unit.refusal(cause, "install tasio for all users, as its package does"))
        },
    )
}

//! The text of a unit's drop-in.
//!
//! It sets the environment, and leaves the unit's commands as its package has them. A list in the unit's sandbox is added to
//! only if the unit has it: a first entry would forbid all else. The unit is not ordered after the service, which waits for the
//! network, since that could make a cycle at boot.

use tasio_control::discovery::{FOLLOW_VARIABLE, SOCKET_VARIABLE, SYSTEM_SOCKET};
use tasio_service::Error;

use super::obstacles;
use super::unit::Unit;
use crate::libraries::{self, SOCKETS, ZIO};

/// The first line, by which `tasio disable` knows the file.
pub(super) const MARK: &str = "# Written by `tasio enable`, and removed by `tasio disable`.\n";

/// Each start makes a copy of the device that anyone may open, where only root can reach it. The unit then has it mounted.
const GRANT: &str = "\
ExecStartPre=-+/bin/sh -c 'install -d -m 700 /dev/tasio && cp -an /dev/userfaultfd /dev/tasio && chmod 666 /dev/tasio/userfaultfd'
BindPaths=-/dev/tasio/userfaultfd:/dev/userfaultfd
";

/// One word of a setting, whatever it holds.
fn quoted(word: &str) -> String {
    let spell = |character: char| match character {
        '%' => "%%".into(),
        '"' | '\\' => format!("\\{character}"),
        _ if character.is_ascii_control() => format!("\\x{:02x}", u32::from(character)),
        _ => character.to_string(),
    };
    format!("\"{}\"", String::from_iter(word.chars().map(spell)))
}

fn preload_of(unit: &Unit) -> String {
    unit.list("Environment")
        .iter()
        .find_map(|entry| entry.strip_prefix("LD_PRELOAD="))
        .unwrap_or_default()
        .into()
}

pub(super) fn compose(unit: &Unit, with_zio: bool) -> Result<String, Error> {
    let names = with_zio.then_some(ZIO).into_iter().chain([SOCKETS]);
    let ours = names.map(libraries::find).collect::<Result<Vec<_>, _>>()?;
    obstacles::check(unit, &ours)?;
    let preload = libraries::ahead_of(&ours, preload_of(unit).as_ref());
    let mut text = format!(
        "{MARK}[Unit]\nWants=tasio.service\n\n[Service]\nEnvironment={}\n\
         Environment={SOCKET_VARIABLE}={SYSTEM_SOCKET} {FOLLOW_VARIABLE}=1\n",
        quoted(&format!("LD_PRELOAD={}", preload.display()))
    );
    if unit.has("NoExecPaths") {
        text.extend(ours.iter().map(|library| format!("ExecPaths={}\n", quoted(&library.to_string_lossy()))));
    }
    if with_zio {
        text += GRANT;
        if unit.has("PrivateDevices") || unit.has("DeviceAllow") || unit.get("DevicePolicy") != "auto" {
            text += "DeviceAllow=/dev/userfaultfd rwm\n";
        }
        if unit.has("SystemCallFilter") {
            text += "SystemCallFilter=userfaultfd mincore pidfd_getfd\n";
        }
    }
    Ok(text)
}

pub(super) fn check_in_force(unit: &Unit) -> Result<(), Error> {
    let remedy = "`systemctl cat` shows it: give it a name that sorts before tasio.conf, and run this again";
    preload_of(unit)
        .contains(SOCKETS)
        .then_some(())
        .ok_or_else(|| unit.refusal("a later drop-in overrides LD_PRELOAD", remedy))
}

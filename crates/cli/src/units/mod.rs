//! `tasio enable` and `tasio disable`: the drop-in that puts a systemd service under tasio.

mod drop_in;
mod obstacles;
mod unit;

use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{fs, iter};

use tasio_service::Error;

use self::unit::{Unit, systemctl};
use crate::arguments::{DisableArgs, EnableArgs};
use crate::say;

fn path_of(unit: &Unit) -> PathBuf {
    format!("/etc/systemd/system/{}.d/tasio.conf", unit.name).into()
}

fn failure(verb: &str, path: &Path, error: &io::Error) -> Error {
    let remedy =
        if error.kind() == ErrorKind::PermissionDenied { "run this as root" } else { "check that path" };
    Error::new(format!("{verb} {}", path.display()), error.kind(), remedy)
}

/// Whether the drop-in is there. A file that `enable` did not write is an error.
fn is_enabled(path: &Path) -> Result<bool, Error> {
    match fs::read(path) {
        Ok(text) if text.starts_with(drop_in::MARK.as_bytes()) => Ok(true),
        Ok(_) => Err(Error::new(
            format!("change {}", path.display()),
            "`tasio enable` did not write it",
            "rename or remove it",
        )),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(failure("read", path, &error)),
    }
}

fn print(text: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{text}");
}

/// systemd must never find half of the file.
fn write(path: &Path, text: &str) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    crate::replace_file(path, text.as_bytes())
}

pub(crate) fn enable(arguments: &EnableArgs) -> Result<(), Error> {
    let named = Unit::find(&arguments.unit)?;
    named.check_loaded()?;
    // A unit such as postgresql.service runs nothing itself, and only stands for its parts.
    let parts = named.parts()?;
    let units = if parts.is_empty() { std::slice::from_ref(&named) } else { &parts };
    let prepare = |unit| {
        let path = path_of(unit);
        is_enabled(&path)?;
        Ok((path, drop_in::compose(unit, arguments.zio)?))
    };
    for (path, text) in units.iter().map(prepare).collect::<Result<Vec<_>, Error>>()? {
        if arguments.dry_run {
            print(format_args!("would write {}:\n\n{text}", path.display()));
        } else {
            write(&path, &text).map_err(|error| failure("write", &path, &error))?;
            print(format_args!("wrote {}", path.display()));
        }
    }
    if Unit::find("tasio")?.check_loaded().is_err() {
        say(
            "there is no tasio.service, and nothing gains without a service: install the package, or run `tasio serve` as root",
        );
    }
    if arguments.dry_run {
        return Ok(());
    }
    reload(&named, units)
}

pub(crate) fn disable(arguments: &DisableArgs) -> Result<(), Error> {
    let named = Unit::find(&arguments.unit)?;
    let mut paths = Vec::new();
    for path in iter::once(&named).chain(&named.parts()?).map(path_of) {
        paths.extend(is_enabled(&path)?.then_some(path));
    }
    // A drop-in can outlast its unit's package.
    if paths.is_empty() {
        return named.check_loaded().map(|()| print(format_args!("tasio is not enabled for {}", named.name)));
    }
    for path in &paths {
        if !arguments.dry_run {
            fs::remove_file(path).map_err(|error| failure("remove", path, &error))?;
            // This fails if the unit has other drop-ins.
            let _ = fs::remove_dir(path.with_file_name(""));
        }
        print(format_args!(
            "{} {}",
            if arguments.dry_run { "would remove" } else { "removed" },
            path.display()
        ));
    }
    if arguments.dry_run { Ok(()) } else { reload(&named, &[]) }
}

fn reload(unit: &Unit, enabled: &[Unit]) -> Result<(), Error> {
    systemctl(&["daemon-reload"])?;
    enabled.iter().try_for_each(|unit| drop_in::check_in_force(&Unit::find(&unit.name)?))?;
    print(format_args!(
        "it takes effect at the next start: systemctl restart '{}'",
        unit.name.replace("@.", "@*.")
    ));
    Ok(())
}

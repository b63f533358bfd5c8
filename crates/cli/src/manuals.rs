//! Man pages and shell completions, made from the command line's own description.

use std::io::Write;
use std::path::Path;

use clap::CommandFactory;
use clap_complete::Shell;
use tasio_service::Error;

use crate::arguments::Command;

pub(crate) fn completions(shell: Shell) -> Result<(), Error> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Command::command(), "tasio", &mut script);
    std::io::stdout()
        .write_all(&script)
        .map_err(|error| Error::new("print the completions", error.kind(), "check where the output goes"))
}

pub(crate) fn man_pages(directory: &Path) -> Result<(), Error> {
    let action = format!("write in {}", directory.display());
    std::fs::create_dir_all(directory)
        .and_then(|()| clap_mangen::generate_to(Command::command(), directory))
        .map_err(|error| Error::new(action, error.kind(), "give a directory that you can write"))
}

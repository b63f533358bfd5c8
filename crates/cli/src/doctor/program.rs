//! Whether one program can gain.

use std::ffi::OsStr;

use super::{Finding, fine, host, note, problem};
use crate::preload_check::{ElfProgram, interpreter_of, locate};

/// Linux follows no more than this many scripts to their interpreter.
const MAX_SCRIPTS: usize = 5;

pub(super) fn examine(name: &OsStr) -> Vec<(&'static str, Finding)> {
    let mut findings = Vec::new();
    match load(name, &mut |finding| findings.push(("program", finding))) {
        Err(finding) => findings.push(("program", finding)),
        Ok(mut program) => {
            findings.push(("TCP", tcp(&mut program)));
            let (libraries, report) = host::libraries();
            let zio = report.map(|report| ("zIO", host::userfaultfd(&report)));
            findings.push(zio.unwrap_or(("libraries", libraries)));
        }
    }
    findings
}

/// Follows scripts to the program that runs them. The error is why that cannot gain.
fn load(name: &OsStr, add: &mut impl FnMut(Finding)) -> Result<ElfProgram, Finding> {
    let missing = || problem(format!("there is no program {}", name.display()), "check its name and PATH");
    let mut path = locate(name).ok_or_else(missing)?;
    for _ in 0..MAX_SCRIPTS {
        let Some(interpreter) = interpreter_of(&path) else { break };
        add(fine(format!("{} is a script, run by {}", path.display(), interpreter.display())));
        path = interpreter;
    }
    let file = path.display();
    let unreadable =
        || problem(format!("{file} cannot be read as a program"), "try it with `tasio run --summary`");
    let program = ElfProgram::read(&path).ok_or_else(unreadable)?;
    if let Some(obstacle) = program.obstacle {
        return Err(problem(format!("{file} cannot gain: it {}", obstacle.explain()), obstacle.remedy()));
    }
    add(fine(format!("{file} can gain: it is linked dynamically")));
    Ok(program)
}

fn tcp(program: &mut ElfProgram) -> Finding {
    if program.imports(|name| name.starts_with("io_uring_queue_init")) {
        fine("it is linked with liburing: it gains within the host, on the sockets that it uses through libc")
    } else if program.imports(|name| ["accept", "accept4", "connect"].contains(&name)) {
        fine("it makes connections through libc, where tasio can take them")
    } else {
        let text = "it makes no connection itself, though its libraries or its children may";
        note(text, "`tasio run --summary` shows what a run gained")
    }
}

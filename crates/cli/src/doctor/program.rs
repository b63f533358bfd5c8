//! Whether one program can gain.

use std::ffi::OsStr;

use super::{Finding, fine, host, note, problem};
use crate::prospects::{Program, interpreter_of, locate};

/// Linux follows no more than this many scripts to their interpreter.
const MAX_SCRIPTS: usize = 5;

pub(super) fn examine(name: &OsStr) -> Vec<(&'static str, Finding)> {
    let Some(mut path) = locate(name) else {
        return vec![(
            "program",
            problem(format!("there is no program {}", name.display()), "check its name and PATH"),
        )];
    };
    let mut findings = Vec::new();
    while let Some(interpreter) = interpreter_of(&path).filter(|_| findings.len() < MAX_SCRIPTS) {
        findings.push((
            "program",
            fine(format!("{} is a script, run by {}", path.display(), interpreter.display())),
        ));
        path = interpreter;
    }
    let (file, program) = (path.display(), Program::read(&path));
    let Some(mut program) = program else {
        let text = format!("{file} cannot be read as a program");
        findings.push(("program", problem(text, "try it with `tasio run --summary`")));
        return findings;
    };
    if let Some(obstacle) = program.obstacle {
        findings.push((
            "program",
            problem(format!("{file} cannot gain: it {}", obstacle.explain()), obstacle.remedy()),
        ));
        return findings;
    }
    findings.push(("program", fine(format!("{file} can gain: it is linked dynamically"))));
    findings.push(("TCP", tcp(&mut program)));
    let (libraries, report) = host::libraries();
    findings.push(report.map_or(("libraries", libraries), |report| ("zIO", host::userfaultfd(&report))));
    findings
}

fn tcp(program: &mut Program) -> Finding {
    if program.imports(|name| name.starts_with("io_uring_queue_init")) {
        note(
            "it is linked with liburing, so its connections stay on the kernel",
            "use a build without io_uring",
        )
    } else if program.imports(|name| ["accept", "accept4", "connect"].contains(&name)) {
        fine("it makes connections through libc, where tasio can take them")
    } else {
        let text = "it makes no connection itself, though its libraries or its children may";
        note(text, "`tasio run --summary` shows what a run gained")
    }
}

//! Runs the files in `cases/`, each case in a process of its own.
//!
//! They run on the kernel too, which shows that what they state is what Linux does. `TASIO_CASE`
//! picks those whose names contain it.

use crate::rig::{Host, Launch, PYTHON, Stack, skip, source};

/// A count that stays the same while the service carries every connection, or grows with each that is spliced.
fn path_count(host: &Host, stack: Stack) -> u64 {
    match stack {
        Stack::Spliced | Stack::Auto => host.counter("/connections/spliced"),
        Stack::Kernel | Stack::Unspliced => host.kernel_connections(),
    }
}

fn run_cases(file: &str, stack: Stack) {
    let stack_name = &format!("{stack:?}").to_lowercase();
    let Some(host) = Host::on(stack) else { return };
    let file = format!("cases/{file}");
    let (program, script) =
        if file.ends_with(".c") { (host.compile(&file), None) } else { (PYTHON.into(), Some(source(&file))) };
    let list = host.plain(&program).args(&script).env("STACK", stack_name).succeed();
    assert!(!list.is_empty(), "{file} lists no cases");
    let wanted = std::env::var("TASIO_CASE").unwrap_or_default();
    let mut failures = Vec::new();
    for line in list.lines().filter(|line| line.contains(&wanted)) {
        let name = line.trim_end_matches(" may_fall_back");
        let before = path_count(&host, stack);
        let outcome =
            host.program(&program).args(&script).arg(name).env("STACK", stack_name).start().finish();
        let is_carried = (path_count(&host, stack) == before) == (stack == Stack::Unspliced);
        if !outcome.status.success() {
            failures.push(format!("{name}: {}\n{}", outcome.status, outcome.stderr));
        } else if let Some(reason) = outcome.stdout.strip_prefix("skipped: ") {
            skip(reason.trim_end());
        } else if stack != Stack::Kernel && name == line && !is_carried {
            failures.push(format!("{name}: a connection was left to the kernel"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    if stack != Stack::Kernel {
        assert_eq!(host.counter("/evictions"), 0);
    }
}

/// Runs each file on the kernel, under the policy `always`, and on one more stack.
macro_rules! on_stacks {
    ($third:ident: $stack:ident; $($topic:ident: $file:literal,)*) => {$(
        mod $topic {
            use super::{Stack, run_cases};

            #[test]
            fn on_the_kernel() {
                run_cases($file, Stack::Kernel);
            }

            #[test]
            fn spliced() {
                run_cases($file, Stack::Spliced);
            }

            #[test]
            fn $third() {
                run_cases($file, Stack::$stack);
            }
        }
    )*};
}

on_stacks! {
    unspliced: Unspliced;
    corners: "corners.c",
    data: "data.py",
    descriptors: "descriptors.py",
    epoll_order: "epoll_order.py",
    interruptions: "interruptions.c",
    libc_calls: "libc_calls.c",
    options: "options.py",
    processes: "processes.py",
    readiness: "readiness.py",
    sandboxes: "sandboxes.c",
    signals: "signals.c",
    stopped: "stopped.c",
    threads: "threads.c",
}

// These cases are about splices, which a service under `--no-splice` does not make.
on_stacks! {
    under_the_default_policy: Auto;
    past_libc: "past_libc.c",
    takeover: "takeover.py",
}

//! `tasio enable` against a stand-in for `systemctl`, and what its setting does to `exec`. The lab has the real systemd.

use crate::command::assert_one_line;
use crate::rig::{Host, Launch};

/// What `enable --dry-run` does for a service that has these properties.
fn enable(arguments: &str, properties: &str) -> Option<crate::rig::Outcome> {
    let host = Host::new()?;
    host.hand_to_nobody();
    host.write(
        "properties",
        format!("{properties}\nId=app.service\nLoadState=loaded\nDevicePolicy=auto\nSystemCallFilter=~\n"),
    );
    host.write("systemctl", "#!/bin/sh\nexec /bin/cat properties\n");
    host.write("defaults", "A=1\r\n  LD_PRELOAD=libother.so\r\n");
    host.shell("chmod +x systemctl");
    Some(
        host.plain(&format!("./tasio enable --dry-run {arguments}"))
            .env("PATH", host.path(""))
            .start()
            .finish(),
    )
}

#[test]
fn a_drop_in_keeps_the_units_own_preload_and_adds_only_to_lists_that_the_unit_has() {
    let Some(plain) = enable("app", "Environment=A=1 \"LD_PRELOAD=/a%b/libown.so /old/libtasio_zio.so\"")
    else {
        return;
    };
    assert!(
        plain.stdout.contains("/libtasio_sock.so:/a%%b/libown.so\"\n"),
        "{}{}",
        plain.stdout,
        plain.stderr
    );
    assert!(!["zio", "userfaultfd", "ExecPaths", "ExecStart"].iter().any(|word| plain.stdout.contains(word)));
    let lists = ["ExecPaths=", "DeviceAllow=", "SystemCallFilter="];
    for (properties, has_lists) in
        [("", false), ("NoExecPaths=/\nPrivateDevices=yes\nSystemCallFilter=~ptrace", true)]
    {
        let text = enable("--zio app.service", properties).unwrap().stdout;
        assert!(
            text.contains("libtasio_zio.so:") && lists.iter().all(|list| text.contains(list) == has_lists),
            "{text}"
        );
    }
}

#[test]
fn a_unit_that_would_silently_run_without_tasio_is_refused_in_one_line() {
    for (unit, properties, cause) in [
        ("app", "LoadState=not-found", "no such unit"),
        ("app", "LoadState=masked", "masked"),
        ("app.socket", "", "not a service"),
        ("../app", "", "no unit can have that name"),
        ("app", "EnvironmentFiles=defaults (ignore_errors=yes)", "defaults sets LD_PRELOAD"),
        ("app", "RootDirectory=/srv", "a root of its own"),
        ("app", "InaccessiblePaths=/srv -/run", "hides /run"),
        ("app", "RestrictAddressFamilies=AF_INET", "AF_UNIX"),
        ("app", "SystemCallFilter=~ptrace mremap", "kills for mremap"),
        ("app", "ExecStart={ path=/sbin/ldconfig ; argv[]=ldconfig }", "statically linked"),
        ("app", "PrivateTmp=yes", "could not load the libraries"),
    ] {
        let Some(outcome) = enable(unit, properties) else { return };
        assert_one_line(&outcome, 1, &[cause]);
    }
}

#[test]
fn the_libraries_follow_an_exec_only_where_asked_and_never_against_the_programs_will() {
    let host = Host::without_network();
    let execs = host.compile("programs/execs.c");
    host.shell("cp /usr/bin/env privileged; chmod u+s privileged");
    for (arguments, is_asked, follows) in [
        ("/usr/bin/env", true, true),
        ("/usr/bin/env", false, false),
        ("./privileged", true, false),
        ("/usr/bin/env LD_PRELOAD=", true, false),
        ("/usr/bin/env TASIO_FOLLOW_EXEC=1", true, false),
    ] {
        let mut command = host.tasio(&format!("run -- {execs} {arguments}"));
        let seen = command.envs(is_asked.then_some(("TASIO_FOLLOW_EXEC", "1"))).succeed();
        let count = |text| seen.lines().filter(|line| line.contains(text)).count();
        assert_eq!(
            [count("libtasio_sock.so"), count("TASIO_SOCKET=")],
            [10 * usize::from(follows); 2],
            "{arguments}"
        );
        assert_eq!(count(arguments.split_once(' ').map_or("KEPT=1", |(_, variable)| variable)), 10);
    }
    if Host::new().is_some() {
        host.shell("mkdir jail; cp -L --parents /usr/bin/env $(ldd /usr/bin/env | grep -o '/[^ ]*') jail");
        let enter = "import os; os.chroot('jail'); os.execve('/usr/bin/env', ['env'], {})";
        let mut command = host.tasio(&format!("run -- {} -c", crate::rig::PYTHON));
        let jailed = command.arg(enter).env("TASIO_FOLLOW_EXEC", "1").start().finish();
        assert!(
            jailed.status.success() && jailed.stdout.is_empty() && jailed.stderr.is_empty(),
            "{}",
            jailed.stderr
        );
    }
    let by_name = host.tasio("run -- env -i env").env("TASIO_FOLLOW_EXEC", "1").succeed();
    assert!(by_name.contains("libtasio_sock.so"), "{by_name}");
}

//! A database, with its many libraries and threads, runs a standard workload.

use crate::rig::{Host, Launch, NOBODY, Stack, eventually};

#[test]
fn mariadb_runs_sysbench_s_read_write_test() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.hand_to_nobody();
    let folder = host.path("").display().to_string();
    let settings =
        format!("--no-defaults --datadir={folder}data --innodb-log-file-size=8M --tmpdir={folder}");
    host.plain(&format!("{NOBODY} mariadb-install-db {settings} --skip-test-db")).succeed();
    let server = format!("run -- mariadbd {settings} --socket={folder}sql.sock --skip-grant-tables");
    let server = host.tasio_as(65534, &server).start();
    let ask =
        |query: &str| host.program("mariadb --no-defaults -h 127.0.0.1 -N -e").arg(query).start().finish();
    eventually("MariaDB answers", || {
        assert!(!server.has_exited(), "MariaDB did not start");
        ask("create database sbtest").status.success()
    });
    let sysbench = "sysbench oltp_read_write --mysql-host=127.0.0.1 --table-size=2000 --threads=4";
    host.program(&format!("{sysbench} prepare")).succeed();
    let figures = host.program(&format!("{sysbench} --events=200 --time=0 run")).succeed();
    let transactions = figures.lines().find_map(|line| line.trim().strip_prefix("transactions:"));
    assert_eq!(transactions.and_then(|rest| rest.split_whitespace().next()), Some("200"), "{figures}");
    assert_eq!(ask("select count(*) from sbtest.sbtest1").stdout, "2000\n");
    assert!(ask("check table sbtest.sbtest1").stdout.ends_with("OK\n"));
    assert!(ask("shutdown").status.success());
    server.succeed();
}

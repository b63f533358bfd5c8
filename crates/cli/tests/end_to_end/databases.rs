//! Databases, with their many libraries, threads and processes, run standard workloads under the default policy.

use rustix::process::Signal;

use crate::rig::{Host, Launch, NOBODY, Stack, eventually};

/// Runs a workload of this many queries, of which the kernel must carry only each connection's first few. Alone, it would
/// send two segments for each.
#[track_caller]
fn accelerated(host: &Host, workload: &str, queries: u64) -> String {
    let before = host.kernel_segments();
    let figures = host.program(workload).succeed();
    let segments = host.kernel_segments() - before;
    assert!(segments < queries / 2, "the kernel sent {segments} segments: {}", host.stat());
    figures
}

#[test]
fn mariadb_runs_sysbench_s_read_write_test_accelerated() {
    let Some(host) = Host::on(Stack::Auto) else { return };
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
    let figures = accelerated(&host, &format!("{sysbench} --events=200 --time=0 run"), 200 * 20);
    let transactions = figures.lines().find_map(|line| line.trim().strip_prefix("transactions:"));
    assert_eq!(transactions.and_then(|rest| rest.split_whitespace().next()), Some("200"), "{figures}");
    assert_eq!(ask("select count(*) from sbtest.sbtest1").stdout, "2000\n");
    assert!(ask("check table sbtest.sbtest1").stdout.ends_with("OK\n"));
    assert!(ask("shutdown").status.success());
    server.succeed();
}

#[test]
fn postgresql_s_back_ends_run_pgbench_accelerated() {
    let Some(host) = Host::on(Stack::Auto) else { return };
    host.hand_to_nobody();
    let programs = host.plain("sh -c").arg("ls -d /usr/lib/postgresql/*/bin | tail -n 1").succeed();
    let programs = programs.trim();
    host.plain(&format!("{NOBODY} {programs}/initdb --no-sync --auth trust -U tasio data")).succeed();
    let server = format!("run -- {programs}/postgres -D data -F -c unix_socket_directories=");
    let server = host.tasio_as(65534, &server).start();
    let target = "-h 127.0.0.1 -U tasio postgres";
    let ask =
        |query: &str| host.program(&format!("{programs}/psql {target} -XAtc")).arg(query).start().finish();
    eventually("PostgreSQL answers", || {
        assert!(!server.has_exited(), "PostgreSQL did not start");
        ask("select 1").status.success()
    });
    host.program(&format!("{programs}/pgbench -i {target}")).succeed();
    accelerated(&host, &format!("{programs}/pgbench -c 4 -t 200 {target}"), 4 * 200 * 7);
    let audit =
        "select count(*), sum(delta) = (select sum(abalance) from pgbench_accounts) from pgbench_history";
    assert_eq!(ask(audit).stdout, "800|t\n");
    server.signal(Signal::TERM);
    server.succeed();
}

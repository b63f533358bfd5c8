//! Loading the libraries harms no program: its heap, its constructors, its checking tools and its look-ups.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::endian::AnyEndian;

use crate::rig::{Host, LIBRARIES, Launch, NOBODY, PYTHON, Stack, tasio};

/// The status with which `stop_at_main.c` ends a program whose heap is sound.
const SOUND: &str = "77";

/// Whether a program is one that `stop_at_main.c` can stop before it does anything.
fn can_be_stopped(path: &Path) -> Option<bool> {
    let metadata = path.symlink_metadata().ok()?;
    let mut file =
        File::open(path).ok().filter(|_| metadata.is_file() && metadata.mode() & 0o6005 == 0o005)?;
    file.read_exact(&mut [0; 64]).ok()?;
    let mut elf = ElfStream::<AnyEndian, _>::open_stream(file).ok()?;
    let is_go = elf.section_header_by_name(".go.buildinfo").ok()?.is_some();
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let mut imports = symbols.iter().filter(|symbol| symbol.is_undefined());
    Some(!is_go && imports.any(|symbol| names.get(symbol.st_name as usize).ok() == Some("__libc_start_main")))
}

/// The largest programs, which have the most libraries, and an even sample of the rest.
fn programs() -> Vec<PathBuf> {
    let files = ["/usr/bin", "/usr/sbin"].iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let mut all = Vec::from_iter(files.map(|entry| entry.unwrap().path()));
    all.retain(|path| can_be_stopped(path) == Some(true));
    all.sort_by_cached_key(|path| std::cmp::Reverse(path.metadata().unwrap().len()));
    let rest = all.split_off(all.len().min(100));
    all.extend(rest.iter().step_by(rest.len() / 300 + 1).cloned());
    all
}

#[test]
fn hundreds_of_programs_reach_main_with_a_sound_heap() {
    let Some(mut host) = Host::new() else { return };
    host.hand_to_nobody();
    host.serve("");
    host.build("programs/stop_at_main.c", "libstop.so", "-shared -fPIC");
    let programs = programs();
    assert!(programs.len() >= 200, "there are only {} programs", programs.len());
    assert!(programs.iter().any(|path| path.ends_with("mariadbd")), "MariaDB is missing: run ci/setup");
    let statuses = |preload: &str, programs: &[PathBuf]| {
        let script = format!(
            "for program; do setpriv --no-new-privs env LD_PRELOAD={preload} \"$program\" >/dev/null 2>&1; echo $?; done"
        );
        let mut command =
            host.plain(&format!("unshare --pid --ipc --uts --fork --mount-proc {NOBODY} sh -c"));
        Vec::from_iter(command.arg(script).arg("sh").args(programs).succeed().lines().map(String::from))
    };
    let preload = format!("./{}:./{}:./libstop.so", LIBRARIES[0], LIBRARIES[1]);
    let mut sound = 0;
    for batch in programs.chunks(20) {
        for (program, status) in batch.iter().zip(statuses(&preload, batch)) {
            if status == SOUND {
                sound += 1;
            } else {
                let alone = statuses("./libstop.so", std::slice::from_ref(program));
                assert_eq!([status], *alone, "{} starts otherwise under tasio", program.display());
            }
        }
    }
    assert!(sound >= programs.len() * 9 / 10, "only {sound} of {} reached main", programs.len());
}

#[test]
fn an_earlier_constructor_keeps_its_heap_its_error_and_its_socket_on_any_allocator() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.build("programs/early.c", "libearly.so", "-shared -fPIC -DLIBRARY");
    fs::copy(host.path("libearly.so"), host.path("libdeep.so")).unwrap();
    let program = host.build("programs/early.c", "early", "./libearly.so");
    for allocator in ["", "libjemalloc.so.2"] {
        host.program(&program).env("LD_PRELOAD", allocator).succeed();
    }
    assert_eq!(host.counter("/connections/spliced"), 2);
}

#[test]
fn the_libraries_load_in_either_order_and_beside_another_wrapper() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    host.hand_to_nobody();
    host.build("programs/wrapper.c", "libwrapper.so", "-shared -fPIC");
    let program = host.build("programs/exchange.c", "exchange", "");
    let [zio, sockets] = LIBRARIES;
    for order in
        [[zio, sockets, "libwrapper.so"], [sockets, "libwrapper.so", zio], ["libwrapper.so", sockets, zio]]
    {
        let preload = order.map(|name| format!("./{name}")).join(":");
        assert_eq!(host.plain(&program).env("LD_PRELOAD", preload).succeed(), "right\n");
    }
    assert_eq!(host.counter("/connections/spliced"), 3);
}

/// The loader ends a program whose preloaded library needs anything that its image lacks.
#[test]
fn the_libraries_need_only_a_very_old_glibc() {
    let host = Host::without_network();
    let oldest = if cfg!(target_arch = "x86_64") { [2, 3] } else { [2, 17] };
    for library in LIBRARIES {
        let headers = host.plain("objdump --private-headers").arg(tasio().with_file_name(library)).succeed();
        let needed = Vec::from_iter(
            headers.lines().filter_map(|line| line.trim().strip_prefix("NEEDED")).map(str::trim),
        );
        assert!(needed.iter().all(|name| *name == "libc.so.6" || name.starts_with("ld-linux")), "{needed:?}");
        let versions = headers.split_whitespace().filter_map(|word| word.strip_prefix("GLIBC_"));
        let newest = versions
            .map(|version| Vec::<u32>::from_iter(version.split('.').take(2).flat_map(str::parse)))
            .max();
        assert!(newest.as_ref().is_some_and(|newest| newest[..] <= oldest[..]), "{library} needs {newest:?}");
    }
}

#[test]
fn ctypes_reaches_the_same_functions_as_the_program() {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let script = "
import ctypes, sys
libc, program = ctypes.CDLL('libc.so.6'), ctypes.CDLL(None)
for name in 'mremap madvise mprotect fork vfork syscall read send close dup2 epoll_wait sigaction _exit'.split():
    found = [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for library in (libc, program)]
    assert found[0] == found[1], name
";
    for flags in ["", "--no-zio", "--no-tcp"] {
        host.tasio(&format!("run {flags} -- {PYTHON} -c")).arg(script).succeed();
    }
}

/// Runs `exchange.c` alone and under a shell under tasio. Each task names what the tool must say, if anything.
fn check_tool(flags: &str, tool: &str, tasks: &[(&str, &str)]) {
    let Some(host) = Host::on(Stack::Spliced) else { return };
    let program = host.build("programs/exchange.c", "exchange", &format!("-g -fno-builtin {flags}"));
    for (task, complaint) in tasks {
        // The sanitizers of older compilers fail on kernels that randomise many bits of an address.
        let line = format!("setarch -R {tool} {program} {task}");
        let [alone, with_tasio] =
            [host.plain(&line), host.program(&line)].map(|mut command| command.start().finish());
        assert_eq!(
            (alone.status, &alone.stdout),
            (with_tasio.status, &with_tasio.stdout),
            "{}",
            with_tasio.stderr
        );
        assert_eq!(with_tasio.status.success(), complaint.is_empty(), "{task}: {}", with_tasio.stderr);
        assert_eq!(with_tasio.stderr.is_empty(), complaint.is_empty(), "{task}: {}", with_tasio.stderr);
        assert!(with_tasio.stderr.contains(complaint), "{task}: {}", with_tasio.stderr);
    }
}

#[test]
fn the_address_sanitizer_finds_what_it_finds_alone() {
    let tasks = [("", ""), ("overflow_by_read", "heap-buffer-overflow"), ("overlap", "memcpy-param-overlap")];
    for flags in ["", "-static-libasan", "-DOWN_OPTIONS"] {
        check_tool(&format!("-fsanitize=address {flags}"), "", &tasks);
    }
}

#[test]
fn the_leak_sanitizer_finds_what_it_finds_alone() {
    check_tool("-fsanitize=leak", "", &[("threads", ""), ("leak", "detected memory leaks")]);
}

#[test]
fn the_thread_sanitizer_sees_a_connection_order_two_threads() {
    for flags in ["", "-static-libtsan"] {
        check_tool(&format!("-fsanitize=thread {flags}"), "", &[("threads", "")]);
    }
}

#[test]
fn valgrind_finds_what_it_finds_alone() {
    let tool = "valgrind -q --leak-check=full --error-exitcode=9";
    check_tool("", tool, &[("threads", ""), ("overflow_by_read", "unaddressable")]);
}

//! Whether a program can gain from preloaded libraries, as far as its file tells.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_SONAME, EM_AARCH64, EM_X86_64, PT_INTERP};
use elf::endian::AnyEndian;
use elf::file::Class;
use rustix::fs::{Access, access, fgetxattr};
use rustix::process::{getgid, getuid};

/// Why the libraries will do nothing for a program.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PreloadObstacle {
    Static,
    Go,
    Privileged,
    Capabilities,
    Elf32,
    OtherArchitecture,
    Musl,
}

impl PreloadObstacle {
    pub(crate) fn explain(self) -> &'static str {
        match self {
            Self::Static => "is statically linked",
            Self::Go => "is written in Go, which makes its own system calls",
            Self::Privileged => "changes user or group as it starts, so the loader ignores preloads",
            Self::Capabilities => "gains capabilities as it starts, so the loader ignores preloads",
            Self::Elf32 => "is a 32-bit program",
            Self::OtherArchitecture => "is for another kind of processor",
            Self::Musl => "uses musl, and the libraries need glibc",
        }
    }

    pub(crate) fn remedy(self) -> &'static str {
        match self {
            Self::Static | Self::Musl => "use a build that is linked dynamically against glibc",
            Self::Go => "none",
            Self::Privileged | Self::Capabilities => {
                "run a plain copy, and have whatever starts it grant the privilege, as systemd can"
            }
            Self::Elf32 | Self::OtherArchitecture => "use a 64-bit build for this processor",
        }
    }

    /// Whether its loader would complain of the libraries, or fail.
    pub(crate) fn refuses_preload(self) -> bool {
        matches!(self, Self::Elf32 | Self::OtherArchitecture | Self::Musl)
    }
}

/// An ELF file.
pub(crate) struct ElfProgram {
    pub(crate) obstacle: Option<PreloadObstacle>,
    elf: ElfStream<AnyEndian, File>,
}

impl ElfProgram {
    pub(crate) fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let mut elf = ElfStream::<AnyEndian, _>::open_stream(file.try_clone().ok()?).ok()?;
        Some(Self { obstacle: obstacle_in(&mut elf, &file).or_else(|| privilege_of(&file)), elf })
    }

    /// Whether it takes from its libraries a function whose name passes the test.
    pub(crate) fn imports(&mut self, is_sought: impl Fn(&str) -> bool) -> bool {
        self.elf.dynamic_symbol_table().ok().flatten().is_some_and(|(symbols, names)| {
            let mut imports = symbols.iter().filter(|symbol| symbol.is_undefined());
            imports.any(|symbol| names.get(symbol.st_name as usize).is_ok_and(&is_sought))
        })
    }
}

fn obstacle_in(elf: &mut ElfStream<AnyEndian, File>, file: &File) -> Option<PreloadObstacle> {
    let machine = if cfg!(target_arch = "aarch64") { EM_AARCH64 } else { EM_X86_64 };
    let loader = elf.segments().iter().find(|segment| segment.p_type == PT_INTERP).map(|segment| {
        let mut name = [0; 256];
        let _ = rustix::io::pread(file, &mut name, segment.p_offset);
        name.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii().to_string()
    });
    // The dynamic loader itself has no interpreter either, but unlike a static program it has a name.
    let is_named =
        elf.dynamic().ok().flatten().is_some_and(|table| table.iter().any(|entry| entry.d_tag == DT_SONAME));
    let is_go = matches!(elf.section_header_by_name(".go.buildinfo"), Ok(Some(_)));
    match loader {
        _ if elf.ehdr.class == Class::ELF32 => Some(PreloadObstacle::Elf32),
        _ if elf.ehdr.e_machine != machine => Some(PreloadObstacle::OtherArchitecture),
        Some(loader) if loader.contains("ld-musl") => Some(PreloadObstacle::Musl),
        _ if is_go => Some(PreloadObstacle::Go),
        None if !is_named => Some(PreloadObstacle::Static),
        _ => None,
    }
}

fn privilege_of(file: &File) -> Option<PreloadObstacle> {
    let metadata = file.metadata().ok()?;
    let sets = |bit, owner, own| metadata.mode() & bit != 0 && owner != own;
    let sets_user = sets(libc::S_ISUID, metadata.uid(), getuid().as_raw());
    if sets_user || sets(libc::S_ISGID, metadata.gid(), getgid().as_raw()) {
        return Some(PreloadObstacle::Privileged);
    }
    let has_capabilities = fgetxattr(file, "security.capability", &mut [0u8; 32]).is_ok();
    (has_capabilities && !getuid().is_root()).then_some(PreloadObstacle::Capabilities)
}

/// The program that runs a script, looking through `env`.
pub(crate) fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(256).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let first = Path::new(OsStr::from_bytes(words.next()?));
    let operand = words.find(|word| !word.starts_with(b"-") && !word.contains(&b'='));
    let named = operand.filter(|_| first.ends_with("env")).map(OsStr::from_bytes);
    Some(named.map_or(first.into(), |name| locate(name).unwrap_or(name.into())))
}

/// The file that `execvp` would run.
pub(crate) fn locate(program: &OsStr) -> Option<PathBuf> {
    let runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if program.as_encoded_bytes().contains(&b'/') {
        return Some(Path::new(program).into()).filter(runnable);
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|directory| directory.join(program)).find(runnable)
}

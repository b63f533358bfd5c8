//! The servers that are compared, and how each is set up.

use std::fs;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;

use crate::tcp::programs::NGINX_TEMP_PATHS;
use crate::tcp::testbed::{self, Side, Stack, Testbed};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum HttpServer {
    /// nginx, with O_DIRECT from a pool of threads
    NginxDirect,
    /// nginx, through a page cache that has none of the chunks
    NginxCold,
    /// nginx, with every chunk in the page cache
    NginxCached,
    /// tasio stream, with no service
    TasioKernel,
    /// tasio stream
    Tasio,
}

/// What lies between the clients and a server that has a service. The others have a veth pair.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(super) enum Carrier {
    /// AF_XDP on the kernel's address, with Linux clients
    Xdp,
    /// The link device, with the clients behind a second service
    Link,
    /// AF_XDP on an address from --ip, with Linux clients
    Owned,
}

impl Carrier {
    pub(super) fn path(self) -> testbed::Path {
        match self {
            Self::Xdp => testbed::Path::Xdp,
            Self::Link => testbed::Path::Link,
            Self::Owned => testbed::Path::Owned,
        }
    }
}

impl HttpServer {
    pub(super) fn title(self, carrier: Carrier) -> &'static str {
        match self {
            Self::NginxDirect => "nginx, direct I/O",
            Self::NginxCold => "nginx, cold cache",
            Self::NginxCached => "nginx, all cached",
            Self::TasioKernel => "tasio, no service",
            Self::Tasio => match carrier {
                Carrier::Xdp => "tasio, service on the kernel's address",
                Carrier::Link => "tasio, `--ip` on the link",
                Carrier::Owned => "tasio, `--ip` on AF_XDP",
            },
        }
    }

    pub(super) fn stack(self) -> Stack {
        if self == Self::Tasio { Stack::Tasio } else { Stack::Kernel }
    }

    pub(super) fn command(
        self,
        testbed: &Testbed<'_>,
        root: &Path,
        address: SocketAddr,
        tls: bool,
    ) -> Result<Command> {
        let reading = match self {
            // The fastest size that was tried. A read that ends off a block's edge goes through the page cache, so
            // a buffer that took a whole chunk would not be read directly at all.
            Self::NginxDirect => "aio threads; directio 4k; output_buffers 1 128k;",
            Self::NginxCold => "aio threads; sendfile on; output_buffers 1 320k;",
            Self::NginxCached => "sendfile on; open_file_cache max=4096; output_buffers 1 320k;",
            Self::TasioKernel | Self::Tasio => {
                let mut command = testbed.command(Side::Server, &testbed.settings.tasio);
                command.arg("stream").arg(root).arg(format!("--listen={address}"));
                command.args(["--cert=cert.pem", "--key=key.pem"].into_iter().filter(|_| tls));
                return Ok(command);
            }
        };
        fs::write(testbed.file("nginx.conf"), nginx_configuration(root, address, tls, reading))?;
        let mut command = testbed.command(Side::Server, "nginx");
        command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(testbed.file(""));
        Ok(command)
    }
}

/// One worker for its one CPU, no log, and the cipher that tasio uses.
fn nginx_configuration(root: &Path, address: SocketAddr, tls: bool, reading: &str) -> String {
    let root = root.display();
    let ssl = if tls { "ssl" } else { "" };
    format!(
        "daemon off; master_process off; pid nginx.pid; thread_pool default threads=16;
         events {{ worker_connections 8192; multi_accept on; }}
         http {{
           access_log off; keepalive_requests 1000000000; {NGINX_TEMP_PATHS}
           {reading} tcp_nopush on;
           ssl_protocols TLSv1.3; ssl_conf_command Ciphersuites TLS_AES_128_GCM_SHA256; ssl_buffer_size 16k;
           ssl_certificate cert.pem; ssl_certificate_key key.pem;
           server {{ listen {address} {ssl} backlog=4096; root \"{root}\"; }}
         }}"
    )
}

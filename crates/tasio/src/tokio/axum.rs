//! Lets `axum::serve` take our listener.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use super::{TcpListener, TcpStream};

/// For `ConnectInfo<SocketAddr>`, wrap the listener with axum's `ListenerExt::tap_io`.
impl axum::serve::Listener for TcpListener {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            match Self::accept(self).await {
                Ok(accepted) => return accepted,
                Err(error)
                    if matches!(error.kind(), ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset) => {}
                // Descriptors or memory have run out, and trying again at once would only burn the CPU.
                Err(_) => {
                    if self.ticker.tick().await.is_err() {
                        // Its runtime has shut down, and axum has no way to be told.
                        std::future::pending::<()>().await;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Self::local_addr(self)
    }
}

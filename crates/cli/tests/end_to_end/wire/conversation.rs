//! Connections that stay open while a test changes the world around them.

use super::*;

/// Four open connections: tasio has accepted one and opened one, in each family.
pub(super) struct Conversation {
    /// On tasio. They send a message on each signal, and check its echo.
    pub(super) talker: Process,
    _echoer: Process,
    rounds: u32,
}

impl Conversation {
    pub(super) const CONNECTIONS: u64 = 4;

    /// Opens them, whoever carries them.
    pub(super) fn open(host: &Host, ours: [&str; 2], peer: &Host, theirs: [&str; 2]) -> Self {
        let start = |side: &Host, role, addresses: [&str; 2]| {
            let mut command = side.program(PYTHON);
            let process = command.arg(source("programs/conversation.py")).arg(role).args(addresses).start();
            process.await_line("listening");
            side.has_service();
            process
        };
        let (echoer, talker) = (start(peer, "echo", ours), start(host, "talk", theirs));
        for process in [&echoer, &talker] {
            process.signal(Signal::USR1);
        }
        talker.await_line("connected");
        Self { talker, _echoer: echoer, rounds: 0 }
    }

    /// Opens them, and talks until the service carries them.
    pub(super) fn start(host: &Host, ours: [&str; 2], peer: &Host, theirs: [&str; 2]) -> Self {
        let mut conversation = Self::open(host, ours, peer, theirs);
        conversation.await_carried(host);
        conversation
    }

    #[track_caller]
    pub(super) fn await_carried(&mut self, host: &Host) {
        eventually("the service carries every connection", || {
            let before = host.counter("/tcp/bytes_sent");
            self.exchange();
            host.counter("/flows") == Self::CONNECTIONS && host.counter("/tcp/bytes_sent") > before
        });
    }

    pub(super) fn send(&mut self) {
        self.rounds += 1;
        self.talker.signal(Signal::USR1);
    }

    #[track_caller]
    pub(super) fn await_echoes(&self) {
        self.talker.await_line(&format!("echoed {}", self.rounds));
    }

    #[track_caller]
    pub(super) fn exchange(&mut self) {
        self.send();
        self.await_echoes();
    }
}

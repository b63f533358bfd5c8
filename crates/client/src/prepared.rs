//! Connections made ahead of time, for a process that keeps connecting to one place.
//!
//! Whether the service or the kernel carries a connection must be known when `connect` returns, and
//! asking costs two switches of thread. So the service settles that for several at once, and a
//! `connect` then only tells it to send the SYN.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tasio_queues::control::{PREPARED, Reply, Request};
use tasio_queues::{Command, End, Handle, Place, Side, State};

use crate::{Connection, Session, lock};

/// Connections are prepared once this many have gone to one place, each soon after the last.
const STREAK: usize = PREPARED;
const SOON: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Prepared {
    /// Where the last `connect` went, and when.
    last: Option<(SocketAddr, Instant)>,
    streak: usize,
    /// Their handles count as held.
    spare: Vec<(Handle, Place)>,
}

impl Session {
    /// Starts a prepared connection to `to`, if there is one or it is time to make some.
    pub(crate) fn dial_prepared(self: &Arc<Self>, to: SocketAddr) -> Option<Connection> {
        // A forked child's dead session may be locked for good, and another thread may be asking.
        let mut prepared = self.prepared.try_lock().ok().filter(|_| self.is_alive())?;
        let now = Instant::now();
        // Routes and addresses change, so spare ones do not wait long.
        if prepared.last.replace((to, now)).is_none_or(|(last, then)| last != to || now - then > SOON) {
            prepared.streak = 0;
            prepared.spare.drain(..).for_each(|(handle, _)| self.release(handle));
        }
        prepared.streak += 1;
        if prepared.spare.is_empty() && prepared.streak > STREAK {
            prepared.spare = self.prepare(to).unwrap_or_default();
            prepared.streak = if prepared.spare.is_empty() { 0 } else { STREAK };
        }
        let (handle, place) = prepared.spare.pop()?;
        let hold = self.hold(&mut lock(&self.commands), handle);
        let end = End::new(self.arena(handle, place.arena).ok()?, place.slot, Side::First);
        // A dial has no answer, so a service that has just died must be noticed here.
        (end.endpoint().state().contains(State::CONNECTING) && !self.attachment.is_hung_up()).then(|| {
            self.command(Command::Dial(handle));
            Connection::new(hold, end)
        })
    }

    fn prepare(&self, to: SocketAddr) -> Option<Vec<(Handle, Place)>> {
        let _acquiring = self.begin_acquiring().ok()?;
        let reserved: Vec<_> = (0..PREPARED).map_while(|_| lock(&self.commands).handles.reserve()).collect();
        let ask = |handles| self.call(&Request::Prepare(handles, to), &[]).ok();
        let places = match reserved[..].try_into().ok().and_then(ask) {
            Some((Reply::Prepared(places), _)) => places,
            _ => [None; PREPARED],
        };
        let mut commands = lock(&self.commands);
        let made = reserved.into_iter().zip(places).rev().filter_map(|(handle, place)| {
            if place.is_some() {
                commands.handles.hold(handle)
            } else {
                commands.handles.free(handle)
            }
            Some((handle, place?))
        });
        Some(made.collect())
    }
}

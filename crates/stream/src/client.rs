//! One connection, from request to request.

use std::io;
use std::time::{Instant, SystemTime};

use tasio::low::{Input, Output};

use crate::body::{Body, Progress};
use crate::channel::{Arrival, Channel};
use crate::disk::Read;
use crate::http::{self, Request, Response, Status};
use crate::server::Site;

/// What a client needs next.
pub(crate) enum Next {
    /// An event, or a read that is under way.
    Wait,
    /// A turn at the disk.
    Fetch,
    Close,
}

pub(crate) struct Client {
    channel: Channel,
    /// What has arrived of the next requests.
    requests: Vec<u8>,
    body: Option<Body>,
    /// Whether the response under way is the connection's last.
    is_last: bool,
    deadline: Deadline,
}

#[derive(Clone, Copy)]
enum Deadline {
    /// For a request to begin, or for a response to move.
    Idle(Instant),
    /// For a request's head, or the handshake, to end.
    Head(Instant),
}

impl Client {
    pub(crate) fn new(site: &Site, now: Instant) -> Option<Self> {
        let (channel, deadline) = (Channel::new(site)?, Deadline::Idle(now + site.limits.idle));
        Some(Self { channel, requests: Vec::new(), body: None, is_last: false, deadline })
    }

    /// Does all that needs no further read.
    pub(crate) fn advance(
        &mut self,
        site: &Site,
        input: &mut Input<'_>,
        output: &mut Output<'_>,
        now: Instant,
    ) -> Next {
        let afresh = Deadline::Idle(now + site.limits.idle);
        loop {
            if let Some(body) = &mut self.body {
                match body.send(&mut self.channel, output) {
                    Progress::None => return body.next(),
                    Progress::Some => self.deadline = afresh,
                    Progress::All => (self.body, self.deadline) = (None, afresh),
                    // The end comes short of the length that was promised, and with no `close_notify`.
                    Progress::Failed => return Next::Close,
                }
                continue;
            }
            if self.is_last {
                return self.close(output);
            }
            // A client that reads no answers must not have them pile up.
            if !(self.requests.is_empty() && input.is_empty()) && output.room(0) == 0 {
                return Next::Wait;
            }
            if let Some(response) = self.next_response(site) {
                self.begin(response, output);
                self.deadline = afresh;
                continue;
            }
            match self.channel.receive(input, output, &mut self.requests) {
                Arrival::Some => {}
                Arrival::Greeted => self.deadline = afresh,
                Arrival::None | Arrival::Part if input.is_finished() => return self.close(output),
                Arrival::None if self.requests.is_empty() => return Next::Wait,
                Arrival::None | Arrival::Part => return self.await_rest(now + site.limits.head),
                Arrival::End => return self.close(output),
                Arrival::Broken => return Next::Close,
            }
        }
    }

    fn next_response(&mut self, site: &Site) -> Option<Response> {
        let (response, len) = match Request::parse(&self.requests) {
            Ok(parsed) => {
                let (request, len) = parsed?;
                (http::answer(&request, &site.catalogue, SystemTime::now()), len)
            }
            Err(status) => (Response::refusal(status), self.requests.len()),
        };
        self.requests.drain(..len);
        self.requests.shrink_to(1 << 10);
        Some(response)
    }

    fn begin(&mut self, response: Response, output: &mut Output<'_>) {
        self.is_last = response.is_last;
        match response.content {
            Some((title, range)) => self.body = Some(Body::new(response.text, title, range)),
            None => self.channel.write(output, &response.text),
        }
    }

    fn await_rest(&mut self, until: Instant) -> Next {
        if let Deadline::Idle(_) = self.deadline {
            self.deadline = Deadline::Head(until);
        }
        Next::Wait
    }

    /// Starts a read, if the window has room for one.
    pub(crate) fn fetch(&mut self, output: &mut Output<'_>, start: impl FnOnce(Read)) -> Next {
        let Some(body) = &mut self.body else { return Next::Wait };
        match body.plan_read(&self.channel, output) {
            Ok(Some(read)) => {
                start(read);
                body.next()
            }
            Ok(None) => Next::Wait,
            Err(error) => {
                tracing::warn!("a response was cut short, for lack of a buffer: {error}");
                Next::Close
            }
        }
    }

    pub(crate) fn handle_read(&mut self, read: Read, outcome: io::Result<usize>) {
        if let Some(body) = &mut self.body {
            body.handle_read(read, outcome);
        }
    }

    /// A slow disk is not the client's fault.
    pub(crate) fn is_late(&self, now: Instant) -> bool {
        let (Deadline::Idle(deadline) | Deadline::Head(deadline)) = self.deadline;
        now >= deadline && !self.body.as_ref().is_some_and(Body::is_reading)
    }

    pub(crate) fn time_out(&mut self, output: &mut Output<'_>) -> Next {
        match self.deadline {
            _ if self.body.is_some() => return Next::Close,
            Deadline::Head(_) => self.channel.write(output, &Response::refusal(Status::TIMEOUT).text),
            Deadline::Idle(_) => {}
        }
        self.close(output)
    }

    fn close(&mut self, output: &mut Output<'_>) -> Next {
        self.channel.finish(output);
        Next::Close
    }
}

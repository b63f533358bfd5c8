//! One connection, from request to request.

use std::io;
use std::time::{Instant, SystemTime};

use tasio::low::{Input, Output};

use crate::Site;
use crate::body::{Body, Next, Sent};
use crate::channel::Channel;
use crate::disk::Read;
use crate::http::{self, Request, Response, Status};
use crate::tls::Received;

pub(crate) struct HttpClient {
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

impl HttpClient {
    pub(crate) fn new(site: &Site, now: Instant) -> Option<Self> {
        let channel = Channel::new(site)?;
        let deadline = Deadline::Idle(now + site.limits.idle);
        Some(Self { channel, requests: Vec::new(), body: None, is_last: false, deadline })
    }

    /// Parses requests and sends responses, until it must wait for the network or the disk.
    pub(crate) fn advance(
        &mut self,
        site: &Site,
        input: &mut Input<'_>,
        output: &mut Output<'_>,
        now: Instant,
    ) -> Next {
        let idle_deadline = Deadline::Idle(now + site.limits.idle);
        loop {
            if let Some(body) = &mut self.body {
                match body.send(&mut self.channel, output) {
                    Sent::None => return body.next(),
                    Sent::Some => self.deadline = idle_deadline,
                    Sent::All => (self.body, self.deadline) = (None, idle_deadline),
                    // The client sees the failure: the body is shorter than its `Content-Length`, and no `close_notify`
                    // follows.
                    Sent::Failed => return Next::Close,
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
                self.is_last = response.is_last;
                match response.content {
                    Some((file, range)) => self.body = Some(Body::new(response.text, file, range)),
                    None => self.channel.write(output, &response.text),
                }
                self.deadline = idle_deadline;
                continue;
            }
            match self.channel.receive(input, output, &mut self.requests) {
                Received::Some => {}
                Received::HandshakeDone => self.deadline = idle_deadline,
                Received::None | Received::Part if input.is_finished() => return self.close(output),
                Received::None if self.requests.is_empty() => return Next::Wait,
                Received::None | Received::Part => return self.await_rest(now + site.limits.head),
                Received::End => return self.close(output),
                Received::Broken => return Next::Close,
            }
        }
    }

    fn next_response(&mut self, site: &Site) -> Option<Response> {
        let (response, len) = match Request::parse(&self.requests) {
            Ok(parsed) => {
                let (request, len) = parsed?;
                (http::answer(&request, &site.files, SystemTime::now()), len)
            }
            Err(status) => (Response::refusal(status), self.requests.len()),
        };
        self.requests.drain(..len);
        self.requests.shrink_to(1 << 10);
        Some(response)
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

    /// Whether the deadline has passed. It does not count while the client waits for the disk.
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

//! One connection, from request to request.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use tasio::low::{Input, Output};

use crate::Site;
use crate::access_log::{Queue, Record, Said};
use crate::body::{Body, Next, Sent};
use crate::channel::Channel;
use crate::disk::Read;
use crate::files::OpenFile;
use crate::http::{self, Exchange, Request, Response, Route, Status};
use crate::tls::Received;

/// While the server stops, an idle connection stays open this long. A request that is on its way is then answered, and
/// its response tells the client that the connection ends.
const LAST_CALL: Duration = Duration::from_secs(1);

/// What a worker shows each of its clients.
pub(crate) struct Context {
    pub(crate) site: Arc<Site>,
    pub(crate) log: Option<Arc<Queue>>,
    pub(crate) now: Instant,
    pub(crate) stopping_since: Option<Instant>,
}

pub(crate) struct HttpClient {
    peer: IpAddr,
    channel: Channel,
    /// What has arrived of the next requests. One stays here until its file is open.
    requests: Vec<u8>,
    state: State,
    /// Whether the response under way is the connection's last.
    is_last: bool,
    /// Whether its next request waits for it to take the last response.
    is_held_up: bool,
    wait: Wait,
}

enum State {
    AwaitingRequest,
    Opening,
    Opened(Result<OpenFile, Errno>),
    Sending(Body),
}

/// What the connection has been waiting for, and since when.
#[derive(Clone, Copy)]
enum Wait {
    /// For a request to begin, a file to open, or a response to move.
    Idle(Instant),
    /// For a request's head, or the handshake, to end.
    Head(Instant),
}

impl HttpClient {
    pub(crate) fn new(context: &Context, peer: IpAddr) -> Option<Self> {
        Some(Self {
            peer,
            channel: Channel::new(&context.site, peer)?,
            requests: Vec::new(),
            state: State::AwaitingRequest,
            is_last: false,
            is_held_up: false,
            wait: Wait::Idle(context.now),
        })
    }

    /// Parses requests and sends responses, until it must wait for the network or the disk.
    pub(crate) fn advance(
        &mut self,
        context: &Context,
        input: &mut Input<'_>,
        output: &mut Output<'_>,
    ) -> Next {
        loop {
            match &mut self.state {
                State::AwaitingRequest | State::Opened(_) => {}
                State::Opening => return Next::Wait,
                State::Sending(body) => {
                    match body.send(&mut self.channel, output) {
                        Sent::None => return body.next(),
                        Sent::Some => {}
                        Sent::All => self.state = State::AwaitingRequest,
                        // The client sees the failure: the body is shorter than its `Content-Length`, and no
                        // `close_notify` follows.
                        Sent::Failed => return Next::Close,
                    }
                    self.note_progress(context);
                    continue;
                }
            }
            if self.is_last {
                return self.close(output);
            }
            // A client that reads no answers must not have them pile up.
            self.is_held_up = !(self.requests.is_empty() && input.is_empty()) && output.room(0) == 0;
            if self.is_held_up {
                return Next::Wait;
            }
            match self.next_response(context) {
                Some((Route::File(path), _)) => {
                    self.state = State::Opening;
                    self.note_progress(context);
                    return Next::Open(path);
                }
                Some((Route::Answered(response), record)) => {
                    self.respond(output, response, record);
                    self.note_progress(context);
                    continue;
                }
                None => {}
            }
            match self.channel.receive(input, output, &mut self.requests) {
                Received::Some => {}
                Received::HandshakeDone => self.note_progress(context),
                Received::Part if input.is_finished() => {
                    self.channel.abandon_handshake("it closed the connection");
                    return self.close(output);
                }
                Received::None if input.is_finished() => return self.close(output),
                Received::None if self.requests.is_empty() => return Next::Wait,
                Received::None | Received::Part => return self.await_rest(context),
                Received::End => return self.close(output),
                Received::Broken => return Next::Close,
            }
        }
    }

    /// Answers the next request if all of it has come, unless its file must first be opened in the background.
    fn next_response(&mut self, context: &Context) -> Option<(Route, Option<Record>)> {
        let (request, len) = match Request::parse(&self.requests) {
            Ok(parsed) => parsed?,
            Err(status) => {
                let record = self.record_refusal(context, status);
                return Some((Route::Answered(Response::refusal(status)), record));
            }
        };
        let is_last = self.is_last || context.stopping_since.is_some() || self.channel.is_worn_out();
        let exchange = Exchange::new(&request, &context.site.config, is_last);
        let response = match std::mem::replace(&mut self.state, State::AwaitingRequest) {
            State::Opened(opened) => exchange.answer(opened),
            _ => match exchange.route() {
                Route::Answered(response) => response,
                Route::File(path) => match context.site.files.open_at_once(&path) {
                    Some(opened) => exchange.answer(opened),
                    None => return Some((Route::File(path), None)),
                },
            },
        };
        let record =
            context.log.as_ref().map(|log| Record::new(log, self.peer, request.said(), response.status));
        self.requests.drain(..len);
        self.requests.shrink_to(1 << 10);
        Some((Route::Answered(response), record))
    }

    fn record_refusal(&self, context: &Context, status: Status) -> Option<Record> {
        let said = Said { line: http::first_line(&self.requests), ..Said::default() };
        context.log.as_ref().map(|log| Record::new(log, self.peer, said, status))
    }

    fn respond(&mut self, output: &mut Output<'_>, response: Response, mut record: Option<Record>) {
        self.is_last = response.is_last;
        if let Some(record) = &mut record {
            record.add_sent(response.explanation_len);
        }
        match response.content {
            Some((file, range)) => self.state = State::Sending(Body::new(response.text, file, range, record)),
            None => self.channel.write(output, &response.text),
        }
    }

    fn note_progress(&mut self, context: &Context) {
        self.wait = Wait::Idle(context.now);
    }

    fn await_rest(&mut self, context: &Context) -> Next {
        if let Wait::Idle(_) = self.wait {
            self.wait = Wait::Head(context.now);
        }
        Next::Wait
    }

    pub(crate) fn handle_opened(&mut self, context: &Context, opened: Result<OpenFile, Errno>) {
        self.state = State::Opened(opened);
        self.note_progress(context);
    }

    /// Starts a read, if the window has room for one.
    pub(crate) fn fetch(&mut self, output: &mut Output<'_>, start: impl FnOnce(Read)) -> Next {
        let State::Sending(body) = &mut self.state else { return Next::Wait };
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
        if let State::Sending(body) = &mut self.state {
            body.handle_read(read, outcome);
        }
    }

    /// Whether a request has come whose response has not all been given to TCP.
    pub(crate) fn is_responding(&self) -> bool {
        !matches!(self.state, State::AwaitingRequest)
    }

    /// Whether it has waited too long. The time does not count while it waits for a local disk, or for its turn there.
    pub(crate) fn is_late(&self, context: &Context, is_queued: bool) -> bool {
        let limits = &context.site.config.limits;
        let deadline = match (&self.state, self.wait, context.stopping_since) {
            (State::Sending(body), ..) if body.is_local() && (is_queued || body.is_reading()) => {
                return false;
            }
            (State::AwaitingRequest, Wait::Idle(since), Some(stop)) if !self.is_held_up => {
                since.max(stop) + LAST_CALL
            }
            (_, Wait::Idle(since), _) => since + limits.idle,
            (_, Wait::Head(since), _) => since + limits.head,
        };
        context.now >= deadline
    }

    pub(crate) fn time_out(&mut self, context: &Context, output: &mut Output<'_>) -> Next {
        match (&self.state, self.wait) {
            (State::Sending(_), _) => return Next::Close,
            (State::Opening, _) => {
                self.state = State::Opened(Err(Errno::TIMEDOUT));
                self.is_last = true;
                if let Some((Route::Answered(response), record)) = self.next_response(context) {
                    self.respond(output, response, record);
                }
            }
            (_, Wait::Idle(_)) => {}
            (_, Wait::Head(_)) if matches!(self.channel, Channel::Handshake(_)) => {
                self.channel.abandon_handshake("it took too long");
            }
            (_, Wait::Head(_)) => {
                let record = self.record_refusal(context, Status::TIMEOUT);
                self.respond(output, Response::refusal(Status::TIMEOUT), record);
            }
        }
        self.close(output)
    }

    /// Follows a reset, or another failure of the connection.
    pub(crate) fn handle_failure(&mut self, error: &io::Error) -> Next {
        // A load balancer's health check connects, sends nothing and resets.
        if let Wait::Head(_) = self.wait {
            self.channel.abandon_handshake(&error.to_string());
        }
        Next::Close
    }

    fn close(&mut self, output: &mut Output<'_>) -> Next {
        self.channel.finish(output);
        Next::Close
    }
}

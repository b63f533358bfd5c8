//! A client and a server on the low-level API, for the tests to set against each other.

use std::io;
use std::net::SocketAddr;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tasio::low::{Event, EventKind, Id, Input, Output, Poller};

use crate::support::PATIENCE;

/// Bytes that differ for each seed, and show any that is lost, repeated or moved.
pub(crate) fn pattern(length: usize, seed: u64) -> Vec<u8> {
    (0..length as u64)
        .map(|index| (index + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes()[0])
        .collect()
}

/// The next batch.
#[track_caller]
pub(crate) fn batch(poller: &mut Poller) -> Vec<Event> {
    let mut events = Vec::new();
    poller.poll(&mut events, Some(PATIENCE / 2)).unwrap();
    assert!(!events.is_empty(), "nothing happened");
    events
}

/// Polls until `pick` takes an event, and drops the others.
#[track_caller]
pub(crate) fn await_event<T>(poller: &mut Poller, mut pick: impl FnMut(Event) -> Option<T>) -> T {
    loop {
        if let Some(picked) = batch(poller).into_iter().find_map(&mut pick) {
            return picked;
        }
    }
}

#[track_caller]
pub(crate) fn await_end(poller: &mut Poller, id: Id) -> io::Result<()> {
    await_event(poller, |event| match event.kind {
        EventKind::Closed(result) if event.id == id => Some(result),
        _ => None,
    })
}

/// Polls until a while has passed with no event.
pub(crate) fn settle(poller: &mut Poller) -> Vec<Event> {
    let (mut all, mut events) = (Vec::new(), Vec::new());
    loop {
        poller.poll(&mut events, Some(Duration::from_millis(100))).unwrap();
        if events.is_empty() {
            return all;
        }
        all.append(&mut events);
    }
}

/// Both ends of a connection in one poller: the client's, and the server's.
pub(crate) fn pair(poller: &mut Poller) -> (Id, Id) {
    let listener = poller.listen("127.0.0.1:0", 0).unwrap();
    let client = poller.connect(poller.local_addr(listener).unwrap(), 0).unwrap();
    (client, await_event(poller, |event| matches!(event.kind, EventKind::Incoming).then_some(event.id)))
}

pub(crate) fn take_all(input: &mut Input<'_>) -> Vec<u8> {
    let bytes = input.peek(input.len()).to_vec();
    input.release(bytes.len());
    bytes
}

/// Sends each request on a connection of its own, and gives all that came back. A request is ended once its answer
/// has begun, since a connection that is half closed is not taken over.
pub(crate) fn exchange(
    poller: &mut Poller,
    address: SocketAddr,
    requests: &[Vec<u8>],
) -> Vec<io::Result<Vec<u8>>> {
    for (token, request) in (0..).zip(requests) {
        let id = poller.connect(address, token).unwrap();
        let (_, mut output) = poller.stream(id).unwrap();
        output.write(request);
        if request.is_empty() {
            output.finish();
        }
    }
    let (mut replies, mut open) = (Vec::from_iter(requests.iter().map(|_| Ok(Vec::new()))), requests.len());
    while open != 0 {
        for event in batch(poller) {
            let reply = &mut replies[usize::try_from(event.token).unwrap()];
            let (mut input, mut output) = poller.stream(event.id).unwrap();
            if !input.is_empty() {
                output.finish();
            }
            reply.as_mut().unwrap().extend(take_all(&mut input));
            if let EventKind::Closed(result) = event.kind {
                result.unwrap_or_else(|error| *reply = Err(error));
                poller.close(event.id);
                open -= 1;
            }
        }
    }
    replies
}

#[track_caller]
pub(crate) fn assert_echoes(poller: &mut Poller, address: SocketAddr, lengths: &[usize]) {
    let requests = Vec::from_iter((0..).zip(lengths).map(|(seed, &length)| pattern(length, seed)));
    for (reply, request) in exchange(poller, address, &requests).into_iter().zip(&requests) {
        let reply = reply.unwrap();
        assert!(reply == *request, "{} bytes came back for {}, or wrong ones", reply.len(), request.len());
    }
}

pub(crate) fn echo(input: &mut Input<'_>, output: &mut Output<'_>) {
    while !input.is_empty() && !output.is_full() {
        let sent = output.try_write(input.front());
        input.release(sent);
    }
}

/// Runs `serve` on a thread of its own, with a poller that listens at `address`.
pub(crate) fn spawn(
    new: impl FnOnce() -> io::Result<Poller> + Send + 'static,
    address: &'static str,
    serve: impl FnOnce(Poller) + Send + 'static,
) -> SocketAddr {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || {
        let mut poller = new().unwrap();
        let listener = poller.listen(address, 0).unwrap();
        sender.send(poller.local_addr(listener).unwrap()).unwrap();
        serve(poller);
    });
    receiver.recv().unwrap()
}

/// Answers with `answer` for ever, and closes each connection when its peer has finished.
pub(crate) fn serve(mut poller: Poller, answer: fn(&mut Input<'_>, &mut Output<'_>)) {
    let mut events = Vec::new();
    loop {
        poller.poll(&mut events, None).unwrap();
        for event in &events {
            let (mut input, mut output) = poller.stream(event.id).unwrap();
            match event.kind {
                EventKind::Closed(_) => poller.close(event.id),
                _ => answer(&mut input, &mut output),
            }
        }
    }
}

pub(crate) fn echo_server() -> SocketAddr {
    spawn(Poller::new, "127.0.0.1:0", |poller| serve(poller, echo))
}

/// Echoes through the kernel, as a client that knows nothing of tasio.
#[track_caller]
pub(crate) fn assert_echoes_to_std(address: SocketAddr) {
    let mut client = std::net::TcpStream::connect(address).unwrap();
    io::Write::write_all(&mut client, b"ordinary").unwrap();
    client.shutdown(std::net::Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(client).unwrap(), "ordinary");
}

//! The same source, compiled against `tokio::net` and against `tasio::tokio`, must see the same things.

use std::future::poll_fn;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest, ReadBuf};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::support::{TOO_MUCH, Transcript, on_every_route, pattern};
use crate::tokio_runtimes::on_both_runtimes;

const MOMENT: Duration = Duration::from_millis(10);

macro_rules! stories {
    ($(async fn $name:ident($log:ident) $body:block)*) => {
        stories!(@on theirs, tokio::net, $($name $log $body)*);
        stories!(@on ours, tasio::tokio, $($name $log $body)*);
        $(#[test]
        fn $name() {
            on_every_route(|_| on_both_runtimes(async || ours::$name().await.assert_is(&theirs::$name().await)));
        })*
    };
    (@on $module:ident, $library:ident::$part:ident, $($name:ident $log:ident $body:block)*) => {
        mod $module {
            use $library::$part::{TcpListener, TcpStream, tcp};

            use super::*;

            const _: () = crate::support::goes_anywhere::<(TcpListener, TcpStream)>();

            async fn pair() -> (TcpStream, TcpStream) {
                let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
                let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
                (client, listener.accept().await.unwrap().0)
            }

            $(pub(super) async fn $name() -> Transcript {
                let mut $log = Transcript::default();
                $body
                $log
            })*
        }
    };
}

stories! {
    async fn reads_peeks_and_vectors(log) {
        let (mut client, mut server) = pair().await;
        log.note(Ok(client.is_write_vectored()));
        log.note(client.write(b"").await);
        log.note(client.write_vectored(&[&b"one "[..], b"", b"two three four"].map(IoSlice::new)).await);
        let (mut first, mut second) = ([0; 3], [0; 4]);
        log.note(server.peek(&mut first).await.map(|count| (count, first)));
        let mut buffer = ReadBuf::new(&mut second);
        log.note(poll_fn(|context| server.poll_peek(context, &mut buffer)).await);
        log.note(Ok(buffer.filled()));
        log.note(server.read_u8().await);
        log.note(server.try_read_vectored(&mut [&mut first[..], &mut second].map(IoSliceMut::new)));
        log.note(server.try_read(&mut first).map(|count| (count, first, second)));
        let mut rest = b"kept".to_vec();
        rest.reserve(100);
        log.note(server.try_read_buf(&mut rest).map(|count| (count, &rest)));
        log.note(server.try_read(&mut first));
        log.note(client.shutdown().await);
        log.note(client.write(b"more").await);
        log.note(server.read_buf(&mut rest).await);
        log.note(server.peek(&mut first).await);
    }

    async fn readiness_follows_the_connection(log) {
        let ((mut client, mut server), both) = (pair().await, Interest::READABLE | Interest::WRITABLE);
        log.note(client.ready(both).await);
        log.note(Ok(timeout(MOMENT, client.readable()).await.is_err()));
        log.note(server.write(b"x").await);
        log.note(poll_fn(|context| client.poll_read_ready(context)).await);
        log.note(client.ready(both).await);
        log.note(server.shutdown().await);
        log.note(client.read_to_end(&mut Vec::new()).await);
        log.note(client.ready(Interest::READABLE).await);
        log.note(server.set_zero_linger().and_then(|()| server.linger()));
        drop(server);
        log.note(client.ready(Interest::ERROR).await);
        log.note(client.ready(both).await);
        log.note(client.take_error().map(|error| error.map(|error| error.kind())));
        log.note(client.shutdown().await);
    }

    async fn a_full_connection_becomes_writable_again(log) {
        let ((client, server), sent) = (pair().await, pattern(TOO_MUCH));
        log.note(client.writable().await);
        let mut done = 0;
        log.note(loop {
            match client.try_write_vectored(&[IoSlice::new(&sent[done..])]) {
                Ok(count) => done += count,
                failure => break failure,
            }
        });
        let reader = tokio::spawn(async move {
            let mut received = Vec::new();
            while received.len() < TOO_MUCH {
                server.readable().await.unwrap();
                assert_ne!(server.try_read_buf(&mut received).ok(), Some(0));
            }
            received
        });
        while done < TOO_MUCH {
            poll_fn(|context| client.poll_write_ready(context)).await.unwrap();
            done += client.try_write(&sent[done..]).unwrap_or(0);
        }
        assert!(reader.await.unwrap() == sent);
    }

    async fn halves_work_at_once(log) {
        let ((client, mut server), sent) = (pair().await, Arc::new(pattern(TOO_MUCH)));
        let echo = tokio::spawn(async move {
            let (mut reader, mut writer): (tcp::ReadHalf<'_>, tcp::WriteHalf<'_>) = server.split();
            tokio::io::copy(&mut reader, &mut writer).await
        });
        let ((mut reader, mut writer), bytes, mut received) = (client.into_split(), sent.clone(), Vec::new());
        // Dropping the writer is what ends the echo.
        let writing = tokio::spawn(async move { writer.write_all(&bytes).await });
        log.note(reader.read_to_end(&mut received).await);
        log.note(writing.await.unwrap());
        log.note(echo.await.unwrap());
        assert!(received == *sent);
    }

    async fn halves_reunite_or_are_forgotten(log) {
        let (client, server) = pair().await;
        let ((client_in, client_out), (server_in, server_out)) = (client.into_split(), server.into_split());
        let tcp::ReuniteError(client_in, server_out) = client_in.reunite(server_out).unwrap_err();
        let mut server = server_out.reunite(server_in).unwrap();
        log.note(client_out.as_ref().set_nodelay(true).and_then(|()| client_in.as_ref().nodelay()));
        client_out.forget();
        log.note(Ok(timeout(MOMENT, server.read_u8()).await.is_err()));
        log.note(server.write(b"x").await);
        log.note(client_in.readable().await.and_then(|()| client_in.try_read(&mut [0; 8])));
        drop(client_in);
        log.note(server.read_u8().await);
    }

    async fn every_waiting_task_is_woken(log) {
        let listener = Arc::new(TcpListener::bind("127.0.0.1:0").await.unwrap());
        let (mut acceptors, mut clients) = (JoinSet::new(), Vec::new());
        for listener in vec![listener.clone(); 4] {
            acceptors.spawn(async move { listener.accept().await.map(drop) });
        }
        let poller = listener.clone();
        acceptors.spawn(async move { poll_fn(|context| poller.poll_accept(context)).await.map(drop) });
        log.note(Ok(timeout(MOMENT, listener.accept()).await.is_err()));
        for _ in 0..5 {
            clients.push(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
            log.note(acceptors.join_next().await.unwrap().unwrap());
        }
        let ((mut client, server), mut peekers) = (pair().await, JoinSet::new());
        for server in std::iter::repeat_n(Arc::new(server), 4) {
            peekers.spawn(async move { server.peek(&mut [0; 8]).await });
        }
        sleep(MOMENT).await;
        log.note(client.write(b"all").await);
        for peeked in peekers.join_all().await { log.note(peeked); }
    }

    async fn sockets_leave_the_runtime_and_come_back(log) {
        let socket = socket2::Socket::from(std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        socket.set_nonblocking(true).unwrap();
        let listener = TcpListener::from_std(socket.into()).unwrap().into_std().unwrap();
        log.note(listener.accept().map(drop));
        let listener = TcpListener::try_from(listener).unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap().into_std().unwrap();
        let (mut server, _) = listener.accept().await.unwrap();
        log.note(client.peek(&mut [0]));
        drop(TcpStream::try_from(client.try_clone().unwrap()).unwrap());
        let clone = TcpStream::try_from(client.try_clone().unwrap()).unwrap();
        let mut client = TcpStream::try_from(client).unwrap();
        drop(clone);
        let (read, written) = tokio::join!(client.read_u8(), server.write_u8(7));
        log.note(written.and(read));
    }

    async fn failures_have_the_same_kinds(log) {
        let (listener, nowhere) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), [] as [SocketAddr; 0]);
        let address = listener.local_addr().unwrap();
        let closed = SocketAddr::from(([127, 0, 0, 2], address.port()));
        log.note(TcpListener::bind(address).await.map(drop));
        log.note(TcpListener::bind(&nowhere[..]).await.map(drop));
        log.note(TcpStream::connect(&nowhere[..]).await.map(drop));
        log.note(TcpStream::connect(closed).await.map(drop));
        let _accepted = (TcpStream::connect(address).await.unwrap(), listener.accept().await.unwrap());
        let mut unaccepted = TcpStream::connect(&[closed, address][..]).await.unwrap();
        log.note(Ok(timeout(MOMENT, unaccepted.read_u8()).await.is_err()));
        drop(listener);
        log.note(unaccepted.read_u8().await);
        log.note(unaccepted.write_u8(0).await);
        log.note(TcpListener::bind(address).await.map(drop));
    }
}

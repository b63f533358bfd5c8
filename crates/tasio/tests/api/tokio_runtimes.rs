//! How `tasio::tokio` lives in a runtime: wake-ups, fairness, cancellation, and things that end.

use std::future::poll_fn;
use std::io::{ErrorKind, Read, Write};
use std::pin::pin;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use tasio::tokio::{TcpListener, TcpStream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep;

use crate::support::{
    PATIENCE, Route, Service, TOO_MUCH, eventually, for_each_isolated, isolated, on_every_route, on_routes,
    pattern,
};

const ACCELERATED: [Route; 2] = [Route::Spliced, Route::FastPath];

fn one_thread() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

fn three_threads() -> Runtime {
    Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap()
}

pub(crate) fn on_both_runtimes(body: impl AsyncFn()) {
    for runtime in [one_thread, three_threads] {
        runtime().block_on(body());
    }
}

async fn listener() -> TcpListener {
    TcpListener::bind("127.0.0.1:0").await.unwrap()
}

async fn connect(listener: &TcpListener) -> TcpStream {
    TcpStream::connect(listener.local_addr().unwrap()).await.unwrap()
}

async fn pair() -> (TcpStream, TcpStream) {
    let listener = listener().await;
    (connect(&listener).await, listener.accept().await.unwrap().0)
}

async fn echo(mut stream: TcpStream) {
    let (mut reader, mut writer) = stream.split();
    let _ = tokio::io::copy(&mut reader, &mut writer).await;
}

/// Polls a future once, and drops it.
async fn once<T>(future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    match poll_fn(|context| Poll::Ready(future.as_mut().poll(context))).await {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// A lost wake-up would cost one of these round trips a tick, or hang it. Hundreds of ticks are a hang too.
#[test]
fn no_wake_up_is_lost_whether_the_driver_spins_or_sleeps() {
    on_routes(&[Route::Spliced, Route::Switching, Route::FastPath], |_| {
        on_both_runtimes(async || {
            let (listener, mut clients) = (listener().await, JoinSet::new());
            for number in 0..8 {
                let mut client = tasio::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
                tokio::spawn(echo(listener.accept().await.unwrap().0));
                clients.spawn_blocking(move || {
                    for turn in 0..300 * number {
                        let mut reply = [0; 8];
                        client
                            .write_all(&u64::to_le_bytes(turn))
                            .and_then(|()| client.read_exact(&mut reply))
                            .unwrap();
                        assert_eq!(u64::from_le_bytes(reply), turn);
                        thread::sleep(Duration::from_micros(turn % 100 / 50 * (turn % 200)));
                    }
                });
            }
            clients.join_all().await;
        });
    });
}

#[test]
fn a_listener_takes_both_kinds_of_client() {
    on_routes(&[Route::Kernel, Route::Spliced, Route::FastPath], |route| {
        on_both_runtimes(async || {
            let listener = listener().await;
            let address = listener.local_addr().unwrap();
            let (server, ours) = tokio::join!(biased; listener.accept(), TcpStream::connect(address));
            assert_eq!(
                [server.unwrap().0, ours.unwrap()].each_ref().map(|end| end.is_accelerated()),
                [route != Route::Kernel; 2]
            );
            let (server, plain) =
                tokio::join!(biased; listener.accept(), tokio::net::TcpStream::connect(address));
            let (mut server, mut plain) = (server.unwrap().0, plain.unwrap());
            plain.write_u8(7).await.unwrap();
            assert_eq!((server.read_u8().await.unwrap(), server.is_accelerated()), (7, false));
        });
    });
}

#[test]
fn cancelled_calls_lose_nothing() {
    on_every_route(|_| {
        on_both_runtimes(async || {
            let (listener, sent) = (listener().await, pattern(TOO_MUCH));
            assert!(once(listener.accept()).await.is_none());
            let mut client = connect(&listener).await;
            let (mut server, _) = listener.accept().await.unwrap();
            let (mut done, mut received, mut cancelled) = (0, Vec::new(), [0, 0]);
            while received.len() < sent.len() {
                while done < sent.len() {
                    let Some(count) = once(client.write(&sent[done..])).await else {
                        cancelled[0] += 1;
                        break;
                    };
                    done += count.unwrap();
                }
                yield_now().await;
                while let Some(count) = once(server.read_buf(&mut received)).await {
                    assert_ne!(count.unwrap(), 0);
                }
                cancelled[1] += 1;
                yield_now().await;
            }
            assert!(received == sent && cancelled.iter().all(|&count| count > 0));
        });
    });
}

#[test]
fn a_cancelled_connect_leaves_no_connection_open() {
    isolated(|| {
        let service = Service::for_route(Route::FastPath).unwrap();
        let open_ends = || service.stat()["sockets"].as_u64().unwrap();
        on_both_runtimes(async || {
            let listener = listener().await;
            for _ in 0..20 {
                drop(once(connect(&listener)).await);
            }
            let mut client = connect(&listener).await;
            client.write_u8(7).await.unwrap();
            // A cancelled connection may get as far as the listener, and then ends at once.
            let _server = loop {
                let (mut accepted, _) = listener.accept().await.unwrap();
                if accepted.read_u8().await.ok() == Some(7) {
                    break accepted;
                }
            };
            // The listener is still open, so its closing cannot be what ends the others.
            eventually(|| open_ends() == 2);
        });
    });
}

#[test]
fn a_connection_that_is_always_ready_lets_other_tasks_run() {
    on_routes(&[Route::Spliced], |_| {
        one_thread().block_on(async {
            let (mut client, mut server) = pair().await;
            let other = tokio::spawn(async {
                sleep(Duration::from_millis(5)).await;
            });
            while !other.is_finished() {
                client.write_u8(0).await.and(server.read_u8().await).unwrap();
            }
        });
    });
}

#[test]
fn busy_connections_starve_neither_timers_nor_the_kernels_sockets() {
    on_routes(&ACCELERATED, |_| {
        on_both_runtimes(async || {
            let ((mut client, server), stop) = (pair().await, Arc::new(AtomicBool::new(false)));
            let stopped = stop.clone();
            tokio::spawn(echo(server));
            let busy = tokio::spawn(async move {
                while !stopped.load(Relaxed) {
                    client.write_u8(0).await.and(client.read_u8().await).unwrap();
                }
            });
            let (mut near, mut far) = tokio::net::UnixStream::pair().unwrap();
            for turn in 0..20 {
                let late = async { far.write_u8(turn).await };
                let (read, written) = tokio::join!(biased; near.read_u8(), late);
                assert_eq!(written.and(read).unwrap(), turn);
                sleep(Duration::from_millis(1)).await;
            }
            stop.store(true, Relaxed);
            busy.await.unwrap();
        });
    });
}

#[test]
fn a_task_that_holds_its_thread_does_not_hold_up_the_others() {
    on_routes(&ACCELERATED, |_| {
        let runtime = three_threads();
        let ((hogs_peer, mut hog), (client, server)) =
            runtime.block_on(async { (pair().await, pair().await) });
        let [mut hogs_peer, mut client] = [hogs_peer, client].map(|stream| stream.into_std().unwrap());
        client.set_nonblocking(false).unwrap();
        let ((holding, is_holding), (release, released)) = (mpsc::channel(), mpsc::channel());
        runtime.spawn(echo(server));
        runtime.spawn(async move {
            while hog.read_u8().await.is_ok()
                && holding.send(()).is_ok()
                && released.recv_timeout(PATIENCE).is_ok()
            {}
        });
        for _ in 0..50 {
            hogs_peer.write_all(b"x").unwrap();
            is_holding.recv().unwrap();
            // Even for its own sockets, tokio polls again only once something has woken another worker.
            runtime.spawn(async {});
            client.write_all(b"y").and_then(|()| client.read_exact(&mut [0])).unwrap();
            release.send(()).unwrap();
        }
    });
}

#[test]
fn a_runtime_needs_no_timers_and_may_be_entered_for_each_call() {
    on_routes(&ACCELERATED, |_| {
        let runtime = Builder::new_current_thread().enable_io().build().unwrap();
        let (mut client, server) = runtime.block_on(pair());
        runtime.spawn(echo(server));
        for turn in 0..500 {
            runtime.block_on(client.write_u32(turn)).unwrap();
            assert_eq!(runtime.block_on(client.read_u32()).unwrap(), turn);
        }
    });
}

#[test]
fn a_socket_whose_runtime_has_gone_gives_an_error() {
    on_every_route(|_| {
        let first = three_threads();
        let ((_client, mut server), listener) = (first.block_on(pair()), first.block_on(listener()));
        one_thread().block_on(async {
            let (read, accepted, ()) =
                tokio::join!(biased; server.read_u8(), listener.accept(), async { first.shutdown_background() });
            assert_eq!([read.unwrap_err().kind(), accepted.unwrap_err().kind()], [ErrorKind::Other; 2]);
        });
    });
}

#[test]
fn the_driver_ends_after_the_last_socket_and_returns_with_the_next() {
    on_routes(&[Route::Spliced], |_| {
        one_thread().block_on(async {
            for _ in 0..2 {
                let (mut client, mut server) = pair().await;
                let (read, written) = tokio::join!(biased; server.read_u8(), client.write_u8(7));
                assert_eq!(
                    (written.and(read).unwrap(), Handle::current().metrics().num_alive_tasks()),
                    (7, 1)
                );
                drop((client, server));
                while Handle::current().metrics().num_alive_tasks() != 0 {
                    sleep(Duration::from_millis(10)).await;
                }
            }
        });
    });
}

#[test]
fn a_dead_service_fails_each_connection_that_it_carried() {
    for_each_isolated(&[false, true], |is_threaded| {
        let service = Service::for_route(Route::FastPath);
        if is_threaded { three_threads() } else { one_thread() }.block_on(async {
            let [(mut idle, _a), (mut full, mut unread), (waiting, _b)] =
                [pair().await, pair().await, pair().await];
            let reader = tokio::spawn(async move { idle.read_u8().await.map(drop) });
            let writer = tokio::spawn(async move { full.write_all(&vec![0; TOO_MUCH]).await });
            let waiter =
                tokio::spawn(
                    async move { waiting.readable().await.and(waiting.try_read(&mut [0])).map(drop) },
                );
            sleep(Duration::from_millis(50)).await;
            drop(service);
            for task in [reader, writer, waiter] {
                assert_eq!(task.await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionReset);
            }
            assert_eq!(unread.read_u8().await.unwrap(), 0);
            assert_eq!(unread.shutdown().await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        });
    });
}

#[test]
fn a_waiting_listener_is_accelerated_whenever_a_service_comes() {
    isolated(|| {
        one_thread().block_on(async {
            let listener = Arc::new(listener().await);
            let acceptor = listener.clone();
            tokio::spawn(async move {
                loop {
                    tokio::spawn(echo(acceptor.accept().await.unwrap().0));
                }
            });
            let is_accelerated = async || {
                let mut client = connect(&listener).await;
                assert_eq!(client.write_u8(7).await.and(client.read_u8().await).unwrap(), 7);
                client.is_accelerated()
            };
            for _ in 0..2 {
                assert!(!is_accelerated().await);
                let _service = Service::start("");
                while !is_accelerated().await {
                    sleep(Duration::from_millis(20)).await;
                }
            }
        });
    });
}

//! The link device between two ends that come and go.

mod support;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Barrier;
use std::time::Duration;
use std::{env, fs, thread};

use tasio_nic::{Device, Link, Queue};
use tasio_wire::FrameSink;
use tempfile::TempDir;

use crate::support::{PATIENCE, drain, is_readable, receive, send, sleep};

fn new_path() -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("cable");
    (directory, path)
}

fn wait_for_peer(link: &mut Link, present: bool) {
    while link.has_peer() != present {
        assert!(is_readable(link, PATIENCE));
        link.handle_readable();
    }
}

fn pair(path: &Path) -> (Link, Link) {
    let (mut first, second) = (Link::open(path).unwrap(), Link::open(path).unwrap());
    wait_for_peer(&mut first, true);
    (first, second)
}

fn assert_frames_cross(a: &mut Link, b: &mut Link) {
    send(a, b"ping");
    a.flush();
    assert_eq!(receive(b), [b"ping"]);
    send(b, b"pong");
    b.flush();
    assert_eq!(receive(a), [b"pong"]);
}

fn fill(link: &mut Link) -> usize {
    let mut frames = 0;
    while link.next_frame().is_some() {
        link.commit(1514);
        frames += 1;
    }
    frames
}

#[test]
fn the_ends_have_their_own_addresses_and_carry_full_frames() {
    let (_directory, path) = new_path();
    let (mut a, mut b) = pair(&path);
    assert!(a.mac() != b.mac() && a.mac().is_unicast() && b.mac().is_unicast());
    assert_eq!((a.mtu(), a.next_frame().unwrap().len()), (1500, 1514));

    send(&mut a, &[9; 1514]);
    assert_eq!(drain(&mut b).len(), 0, "nothing moves before a flush");
    a.flush();
    assert_eq!(drain(&mut b), [[9; 1514]]);
}

#[test]
fn frames_are_dropped_until_there_is_a_peer() {
    let (_directory, path) = new_path();
    let mut a = Link::open(&path).unwrap();
    (0..1000).for_each(|_| send(&mut a, &[0; 1514]));
    assert!(a.prepare_to_sleep() && !is_readable(&a, Duration::ZERO));
    assert_eq!(a.counters().send_dropped, 1000);

    let mut b = Link::open(&path).unwrap();
    assert_frames_cross(&mut b, &mut a);
}

#[test]
fn ends_that_start_together_find_each_other() {
    for _ in 0..50 {
        let (_directory, path) = new_path();
        let start = Barrier::new(2);
        let open = || {
            start.wait();
            Link::open(&path).unwrap()
        };
        let [mut a, mut b] =
            thread::scope(|scope| [scope.spawn(open), scope.spawn(open)].map(|end| end.join().unwrap()));
        wait_for_peer(&mut a, true);
        wait_for_peer(&mut b, true);
        assert_frames_cross(&mut a, &mut b);
    }
}

#[test]
fn a_third_user_is_refused_and_the_two_are_unharmed() {
    let (_directory, path) = new_path();
    let (mut a, mut b) = pair(&path);
    let error = Link::open(&path).err().unwrap().to_string();
    assert!(
        error.ends_with("two services hold its ends already (stop one, or name another path)"),
        "{error}"
    );
    assert_frames_cross(&mut a, &mut b);
}

#[test]
fn an_unusable_path_is_refused_and_left_alone() {
    let (directory, path) = new_path();
    fs::write(&path, "precious").unwrap();
    let refusal = |path: &Path| Link::open(path).err().unwrap().to_string();
    assert!(refusal(&path).contains("Not a directory"));
    assert_eq!(fs::read(&path).unwrap(), b"precious");
    assert!(refusal(&directory.path().join("missing/cable")).contains("No such file"));
    assert!(refusal(&directory.path().join("x".repeat(120))).contains("too long for a socket"));
}

#[test]
fn only_a_sleeper_is_rung_and_only_once() {
    let (_directory, path) = new_path();
    let (mut a, mut b) = pair(&path);
    assert_frames_cross(&mut a, &mut b);
    assert_eq!(a.counters().kicks + b.counters().kicks, 0);

    assert!(b.prepare_to_sleep());
    for _ in 0..3 {
        send(&mut a, b"wake");
        a.flush();
    }
    assert!(is_readable(&b, Duration::ZERO) && a.counters().kicks == 1);
    b.woke();
    b.handle_readable();
    assert!(!is_readable(&b, Duration::ZERO) && !b.prepare_to_sleep());
}

#[test]
fn a_full_ring_holds_the_sender_until_the_peer_reads_or_dies() {
    let (_directory, path) = new_path();
    let (mut a, mut b) = pair(&path);
    let frames = fill(&mut a);
    assert!(a.prepare_to_sleep() && !is_readable(&a, Duration::ZERO));
    assert_eq!(drain(&mut b).len(), frames);
    assert!(is_readable(&a, Duration::ZERO));
    a.woke();
    a.handle_readable();

    assert!(fill(&mut a) > 0);
    drop(b);
    send(&mut a, b"to nobody");
    assert_eq!(a.counters().send_dropped, 1);
}

#[test]
fn either_end_can_be_replaced_and_its_last_frames_arrive() {
    let (_directory, path) = new_path();
    let (mut a, mut b) = pair(&path);
    for _ in 0..4 {
        let mac = b.mac();
        send(&mut b, b"goodbye");
        b.flush();
        drop(b);
        wait_for_peer(&mut a, false);
        assert_eq!(drain(&mut a), [b"goodbye"]);

        drop(Link::open(&path).unwrap());
        b = Link::open(&path).unwrap();
        assert_eq!(b.mac(), mac);
        assert_frames_cross(&mut b, &mut a);
        (a, b) = (b, a);
    }
}

#[test]
fn sleeping_ends_lose_no_frame_and_no_wake_up() {
    const FRAMES: usize = 200_000;
    let numbered = |number: usize| [&number.to_le_bytes()[..], &[1; 1500][..number % 1500]].concat();
    let (_directory, path) = new_path();
    let (mut a, mut b) = pair(&path);
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..FRAMES {
                send(&mut a, &numbered(number));
                if number % 7 == 0 {
                    a.flush();
                }
            }
            a.flush();
        });
        let mut next = 0;
        while next < FRAMES {
            for frame in receive(&mut b) {
                assert!(frame == numbered(next), "frame {next} differs");
                next += 1;
            }
        }
    });
}

#[test]
fn a_killed_process_can_be_replaced_at_once() {
    const VICTIM: &str = "TASIO_TEST_VICTIM";
    if let Some(path) = env::var_os(VICTIM) {
        let mut link = Link::open(path.as_ref()).unwrap();
        while link.has_peer() {
            fill(&mut link);
            sleep(&mut link);
        }
        return;
    }
    let (_directory, path) = new_path();
    let mut survivor = Link::open(&path).unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    let mut victim =
        command.arg("a_killed_process").env(VICTIM, &path).stdout(Stdio::null()).spawn().unwrap();
    wait_for_peer(&mut survivor, true);
    while survivor.receive(&mut |frames| assert_eq!(frames[0].len(), 1514)) == 0 {
        sleep(&mut survivor);
    }

    victim.kill().unwrap();
    let mut successor = Link::open(&path).unwrap();
    victim.wait().unwrap();
    drain(&mut survivor);
    assert_frames_cross(&mut successor, &mut survivor);
}

//! Services that stop or are killed while they carry connections that they took over.

use rustix::process::{Pid, kill_process};

use super::conversation::Conversation;
use super::sharing::switch;
use super::*;

/// Sends the service a signal, and waits until it and its guardian have let go of the interface.
fn stop(host: &mut Host, signal: Signal) {
    let service = host.service.take().unwrap();
    service.signal(signal);
    eventually("the service has exited", || service.has_exited());
    eventually("the interface is free", || !host.shell("ip link show eth0").contains("xdp"));
    assert_eq!(service.finish().status.success(), signal != Signal::KILL);
}

fn pid(id: u32) -> Pid {
    Pid::from_raw(id.cast_signed()).unwrap()
}

#[test]
fn the_kernel_and_then_the_next_service_carry_connections_on() {
    let Some(network) = Network::facing_linux("") else { return };
    network.lose(5);
    let Network { mut host, peer } = network;
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    for signal in [Signal::TERM, Signal::INT, Signal::KILL, Signal::KILL, Signal::KILL] {
        talk.send();
        stop(&mut host, signal);
        talk.await_echoes();
        host.serve("--device xdp:eth0");
        talk.await_carried(&host);
    }
    assert_eq!(peer.kernel_counter("TcpEstabResets"), 0);
}

#[test]
fn restarts_under_load_and_loss_lose_no_byte() {
    let Some(mut network) = Network::facing_linux("") else { return };
    network.lose(1);
    let ends = switch(&network, 0..6, 200);
    loop {
        let is_over = || ends.iter().all(Process::has_exited);
        eventually("more are taken over", || {
            is_over() || network.host.counter("/connections/taken_over") > 100
        });
        if is_over() {
            break;
        }
        stop(&mut network.host, Signal::TERM);
        network.host.serve("--device xdp:eth0");
    }
    for end in ends {
        end.succeed();
    }
}

#[test]
fn the_program_gets_a_reset_when_the_guardian_is_killed_with_the_service() {
    let Some(Network { mut host, peer }) = Network::facing_linux("") else { return };
    let mut talk = Conversation::start(&host, Network::HOST, &peer, Network::PEER);
    let id = host.service.as_ref().unwrap().id();
    let guardian = std::fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
    kill_process(pid(guardian.trim().parse().unwrap()), Signal::KILL).unwrap();
    stop(&mut host, Signal::KILL);
    talk.send();
    assert!(talk.talker.finish().stderr.contains("ConnectionResetError"));
}

//! The rules for connections from other hosts, where the kernel makes the handshakes. The XDP program applies them.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use tasio_nic::Syns;
use tasio_slowpath::Listing;

use super::Service;

/// A client can keep a declaration after its socket has closed, so the kernel's listeners are looked at this often.
pub(super) const SYN_RULES_GAP: Duration = Duration::from_secs(1);

fn takes(listing: &Listing, ip: IpAddr) -> bool {
    match listing.address.ip().to_canonical() {
        IpAddr::V4(any) if any.is_unspecified() => ip.is_ipv4(),
        IpAddr::V6(any) if any.is_unspecified() => !(ip.is_ipv4() && listing.ipv6_only),
        exact => exact == ip,
    }
}

impl Service {
    /// Follows a change of the rules, the listeners or the host's addresses.
    pub(super) fn update_syn_rules(&mut self) {
        let has_rules = self.paths.env.accounts.has_rules() && self.shared_link().is_some();
        let had_rules = std::mem::replace(&mut self.syn_rules_at, has_rules.then_some(self.io.now)).is_some();
        if !has_rules && !had_rules {
            return;
        }
        let mut verdicts = HashMap::new();
        for listing in self.listings() {
            let port = listing.address.port();
            let of_port =
                Vec::from_iter(self.paths.env.accounts.policy().inbound_verdicts(port, listing.user));
            if of_port.iter().all(|&(_, is_allowed)| is_allowed) {
                continue;
            }
            let addresses =
                self.paths.env.host.netlink.addresses().iter().map(|address| IpAddr::from(address.ip));
            for ip in addresses.filter(|&ip| takes(&listing, ip)) {
                for &(peers, is_allowed) in
                    of_port.iter().filter(|(peers, _)| peers.addr().is_ipv4() == ip.is_ipv4())
                {
                    let syns = Syns {
                        to: SocketAddr::new(ip, port),
                        from: peers.network(),
                        prefix: peers.prefix_len(),
                    };
                    verdicts.insert(syns, is_allowed);
                }
            }
        }
        if let Some(steering) = self.device.as_mut().and_then(|device| device.steering())
            && let Err(error) = steering.set_syn_verdicts(&verdicts)
        {
            tracing::error!("cannot apply the rules to connections from other hosts: {error}");
        }
    }
}

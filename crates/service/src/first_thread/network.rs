//! Changes under a running service: its cable, its interface, and the kernel's addresses and routes.

use tasio_dataplane::Cause;

use super::Service;
use crate::event_source::EventSource;
use crate::netlink::{FirewallWatch, LinkState, NetworkChange};

impl Service {
    fn device_name(&self) -> String {
        self.config.device.as_ref().map(ToString::to_string).unwrap_or_default()
    }

    pub(super) fn handle_device(&mut self) {
        let Some(device) = &mut self.device else { return };
        device.handle_readable();
        if device.interface().is_none() {
            self.handle_carrier(self.read_carrier());
        }
    }

    pub(super) fn read_carrier(&self) -> Option<u64> {
        let device = self.device.as_ref()?;
        match device.interface() {
            Some(interface) => self.paths.env.host.netlink.link(interface)?.is_up.then_some(0),
            None => device.carrier(),
        }
    }

    pub(super) fn handle_carrier(&mut self, carrier: Option<u64>) {
        if std::mem::replace(&mut self.carrier, carrier) == carrier {
            return;
        }
        if carrier.is_none() {
            return tracing::warn!("{} is down: its connections wait for it to return", self.device_name());
        }
        tracing::info!("{} is up", self.device_name());
        // A device discards frames until a flush has got through.
        self.flush();
        self.paths.handle_link_up();
    }

    pub(super) fn handle_netlink(&mut self) {
        let changes = self.paths.env.host.netlink.poll_changes();
        let changes = changes.inspect_err(|error| tracing::warn!("cannot read the kernel's routes: {error}"));
        let changes = changes.unwrap_or_default();
        if changes.contains(&NetworkChange::Routes)
            && let Some(Err(error)) = self.device.as_ref().map(|device| device.check_still_safe())
        {
            self.give_up_device(error);
        }
        for change in changes {
            if let Some(routed) = &mut self.routed
                && matches!(change, NetworkChange::Link { link, .. } if !link.is_some_and(|link| link.is_up))
            {
                routed.note_change();
            }
            let used = self.device.as_ref().and_then(|device| device.interface());
            match change {
                NetworkChange::Link { interface, link } if used == Some(interface) => match link {
                    Some(link) => self.handle_link(link),
                    None => self.give_up_device(format!(
                        "{} has been removed (restart the service once it is back)",
                        self.device_name()
                    )),
                },
                NetworkChange::Addresses => self.update_syn_rules(),
                NetworkChange::Routes => _ = self.with_takeovers(|takeovers, _| takeovers.doubt(None)),
                NetworkChange::Neighbour { interface, ip, mac: Some(_) } if used == Some(interface) => {
                    _ = self.with_takeovers(|takeovers, _| takeovers.doubt(Some(ip)))
                }
                _ => {}
            }
        }
    }

    fn handle_link(&mut self, link: LinkState) {
        let Some(device) = &self.device else { return };
        if link.mac != Some(device.mac()) {
            tracing::warn!("{} has a new MAC address (restart the service to use it)", self.device_name());
        }
        // The device's buffers were sized at the start.
        self.paths.handle_mtu(device.mtu().min(link.mtu as usize).try_into().unwrap_or(u16::MAX));
        self.handle_carrier(link.is_up.then_some(0));
    }

    fn give_up_device(&mut self, cause: impl std::fmt::Display) {
        tracing::warn!(
            "connections to other hosts are left to the kernel, and those of owned addresses have ended: {cause}"
        );
        self.device = None;
        if let Some(threads) = &self.threads {
            threads.drop_device();
        }
        self.give_back_all(Cause::Network);
        self.paths.handle_device_loss();
    }

    pub(super) fn watch_firewall(&mut self) -> std::io::Result<()> {
        if self.firewall.is_none()
            && let Ok(firewall) = FirewallWatch::open()
        {
            self.io.watch(&firewall, EventSource::Firewall)?;
            self.firewall = Some(firewall);
        }
        Ok(())
    }

    /// Follows any change of the firewall's rules or the IPsec policies.
    pub(super) fn handle_firewall(&mut self) {
        let has_new_rules = self.firewall.as_mut().is_some_and(FirewallWatch::take_change);
        let has_new_policies = self.paths.env.host.ipsec.as_mut().is_some_and(|ipsec| ipsec.take_change());
        if has_new_rules || has_new_policies {
            if let Some(routed) = &mut self.routed {
                routed.note_change();
            }
            self.with_takeovers(|takeovers, parts| takeovers.handle_new_rules(parts));
        }
    }
}

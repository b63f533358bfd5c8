//! What is left to a device that finishes checksums and cuts segments.

use tasio_queues::Corrupt;
use tasio_wire::{Headers, Offloads};

use crate::flow::{Active, Status};
use crate::transmit::Plan;

/// A shorter payload is summed as quickly as a device is asked to, and some NICs cut no smaller pieces.
pub(crate) const MIN_TO_OFFLOAD: u32 = 256;

impl Active<'_> {
    /// Adds the segments that would follow a planned one, up to `most` in all, for the device to cut apart.
    /// Says how many the plan then has.
    pub(crate) fn lengthen(
        &self,
        plan: &mut Plan,
        most: usize,
        offloads: Offloads,
    ) -> Result<usize, Corrupt> {
        // Each of these makes a segment differ from the next, or decides about each on its own.
        const SINGLY: Status = Status::PACED
            .union(Status::FORCED)
            .union(Status::REPAIRING)
            .union(Status::HAS_GAPS)
            .union(Status::SEND_CWR);
        let (sender, mss) = (&self.flow.sender, u32::from(self.flow.sender.mss));
        let is_full = matches!(*plan, Plan::Next { len, last: false, .. } if len == mss);
        if !is_full
            || !(MIN_TO_OFFLOAD..=offloads.largest_mss.into()).contains(&mss)
            || self.flow.status.intersects(SINGLY)
        {
            return Ok(1);
        }
        let longest = usize::from(offloads.longest_to(self.flow.tuple(self.rare).remote.ip));
        let fits = longest.saturating_sub(Headers::MAX_SIZE).min(most * usize::from(sender.mss));
        let allowed = sender.window.min(sender.congestion_window).saturating_sub(self.flow.outstanding());
        let (limit, (unsent, finished)) = (allowed.min(fits.try_into().unwrap_or(0)), self.unsent()?);
        let len = if unsent <= limit { unsent } else { limit - limit % mss };
        if len <= mss {
            return Ok(1);
        }
        *plan = Plan::Next { len, last: len == unsent, fin: finished && len == unsent };
        Ok(len.div_ceil(mss) as usize)
    }
}

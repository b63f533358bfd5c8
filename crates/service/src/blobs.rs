//! The blobs that writers have published, for their spliced peers to map.
//!
//! A blob's pages count against its writer for as long as anybody has it, and a sealed file cannot be taken back. So a
//! blob that a stranger has been given stays on its writer's account until the kernel says that it has been freed.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tasio_queues::control::{Audience, Refusal};
use tasio_queues::{BlobFile, BlobId, ClientId};
use tasio_slowpath::{Account, Accounts, Charge, Resource};

use crate::deferred_close::Passed;

/// A blob counts for at least this many bytes, which bounds the number of watches too.
const LEAST_CHARGE: u64 = 256 << 10;

struct Published {
    /// Another thread closes it, since that may free megabytes.
    file: Passed,
    bytes: Rc<Charge>,
    _descriptor: Charge,
}

#[derive(Default)]
pub(crate) struct Blobs {
    published: BTreeMap<(ClientId, BlobId), Published>,
    inotify: Option<OwnedFd>,
    /// The charges for the blobs that strangers have been given, by their watches.
    given: HashMap<i32, Rc<Charge>>,
}

impl Blobs {
    pub(crate) fn publish(
        &mut self,
        name: (ClientId, BlobId),
        file: Passed,
        accounts: &Accounts,
        account: &Arc<Account>,
    ) -> Result<(), Refusal> {
        let size = file.get().and_then(BlobFile::check).ok_or(Refusal::Unsuitable)?.size() as u64;
        self.forget_freed();
        let charge = |resource, amount| accounts.charge(account, resource, amount).ok_or(Refusal::Exhausted);
        let bytes = Rc::new(charge(Resource::Blobs, size.max(LEAST_CHARGE))?);
        self.published
            .insert(name, Published { file, bytes, _descriptor: charge(Resource::Descriptors, 1)? });
        Ok(())
    }

    /// Makes ready to give a blob to a reader that its writer treats as this `audience`.
    pub(crate) fn prepare_to_give(&mut self, name: (ClientId, BlobId), audience: Audience) -> Option<()> {
        let Published { file, bytes, .. } = self.published.get(&name)?;
        if audience != Audience::Trusted {
            if self.inotify.is_none() {
                self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
            }
            let path = format!("/proc/self/fd/{}", file.get()?.as_raw_fd());
            let watch = inotify::add_watch(self.inotify.as_ref()?, path, WatchFlags::DELETE_SELF).ok()?;
            self.given.insert(watch, bytes.clone());
        }
        Some(())
    }

    pub(crate) fn file(&self, name: (ClientId, BlobId)) -> Option<BorrowedFd<'_>> {
        self.published.get(&name)?.file.get()
    }

    /// Every event says that a file has been freed.
    fn forget_freed(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 1024];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            self.given.remove(&event.wd());
        }
    }

    pub(crate) fn withdraw(&mut self, name: (ClientId, BlobId)) {
        self.published.remove(&name);
    }

    pub(crate) fn remove_client(&mut self, client: ClientId) {
        let all = self.published.range((client, BlobId(0))..=(client, BlobId(u64::MAX)));
        for name in Vec::from_iter(all.map(|(&name, _)| name)) {
            self.withdraw(name);
        }
    }
}

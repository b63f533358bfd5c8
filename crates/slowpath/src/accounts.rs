//! How much of the service each user holds, and whether they may have more.
//!
//! Whatever holds a resource holds a [`Charge`] for it, so the accounts cannot drift from the truth.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use strum::{IntoStaticStr, VariantArray};

use crate::policy::Policy;

/// A user may hold this many times what is still free, which is three quarters of what the others
/// leave. So nobody has to know how many users there will be, and there is always some left.
const SHARE: u64 = 3;

/// The most memory that readers can make one user's writers hold. A user with a limit on memory has no blobs.
const BLOBS_OF_ONE_USER: u64 = 256 << 20;

/// Something that the service has only so much of. The variants' names are those of counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Resource {
    /// Ends of connections, until TCP has finished with them.
    Connections,
    /// Bytes that the service may come to touch.
    Memory,
    /// Those of processes, waiters, listeners, arenas and splices. Each mapping has one, so this
    /// bounds those too.
    Descriptors,
    /// Entries in the processes' tables of holder records.
    Handles,
    /// Connections that have been left to `exec` or sent away.
    #[strum(serialize = "escapes")]
    ExportedSockets,
    /// SYNs that have been answered and remembered.
    Handshakes,
    /// Connections that wait for `accept`.
    Unaccepted,
    /// Connections that their programs have closed, and TCP has not.
    Orphans,
    /// Connections in TIME-WAIT.
    TimeWait,
    /// Bytes in the blobs that the user's processes have made, until those have been freed.
    Blobs,
}

/// How much of each [`Resource`] the whole service has.
#[derive(Clone, Copy, Debug)]
pub struct Capacity([u64; Resource::VARIANTS.len()]);

impl Capacity {
    /// That of a service with this many descriptors to spare.
    pub fn new(descriptors: u64) -> Self {
        Self(std::array::from_fn(|index| match Resource::VARIANTS[index] {
            Resource::Connections => 1 << 20,
            Resource::Memory => u64::MAX,
            Resource::Descriptors => descriptors,
            Resource::Blobs => 4 * BLOBS_OF_ONE_USER,
            Resource::Handles => 1 << 26,
            Resource::Handshakes => 1 << 16,
            Resource::ExportedSockets | Resource::TimeWait => 1 << 17,
            Resource::Unaccepted | Resource::Orphans => 1 << 18,
        }))
    }

    /// The same, but for one resource.
    #[must_use]
    pub fn with(mut self, resource: Resource, amount: u64) -> Self {
        self.0[resource as usize] = amount;
        self
    }
}

/// A count for each resource. They are atomic since descriptors are closed by other threads.
type Tally = [AtomicU64; Resource::VARIANTS.len()];

/// What one user holds.
#[derive(Debug)]
pub struct Account {
    /// Whose it is.
    pub user: u32,
    /// Whether the user could stop the service anyway, and so is held to no share of it.
    pub is_trusted: bool,
    held: Tally,
    held_by_all: Arc<Tally>,
}

impl Account {
    /// How much the user holds.
    pub fn held(&self, resource: Resource) -> u64 {
        self.held[resource as usize].load(Relaxed)
    }

    /// Charges for what cannot be refused, whatever the limits say.
    pub fn overdraw(self: &Arc<Self>, resource: Resource, amount: u64) -> Charge {
        let mut charge = Charge { account: self.clone(), resource, amount: 0 };
        charge.add(amount);
        charge
    }
}

/// An amount on a user's account, until this is dropped.
#[derive(Debug)]
pub struct Charge {
    account: Arc<Account>,
    resource: Resource,
    amount: u64,
}

impl Charge {
    /// Whose it is.
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    fn counts(&self) -> [&AtomicU64; 2] {
        [&self.account.held, &*self.account.held_by_all].map(|tally| &tally[self.resource as usize])
    }

    /// Raises the amount, whatever the limits say.
    pub(crate) fn add(&mut self, amount: u64) {
        self.amount += amount;
        for count in self.counts() {
            count.fetch_add(amount, Relaxed);
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        for count in self.counts() {
            count.fetch_sub(self.amount, Relaxed);
        }
    }
}

/// Every user's account, and the policy that limits them.
pub struct Accounts {
    pub(crate) policy: Policy,
    capacity: Capacity,
    /// The user that the service runs as.
    owner: u32,
    by_user: HashMap<(u32, bool), Weak<Account>>,
    held_by_all: Arc<Tally>,
    refusals: Tally,
}

impl Accounts {
    pub(crate) fn new(policy: Policy, capacity: Capacity, owner: u32) -> Self {
        let by_user = HashMap::new();
        Self { policy, capacity, owner, by_user, held_by_all: Arc::default(), refusals: Tally::default() }
    }

    /// How many users hold anything.
    pub(crate) fn len(&self) -> usize {
        self.by_user.values().filter(|account| account.strong_count() != 0).count()
    }

    /// A user's account.
    pub fn account(&mut self, user: u32) -> Arc<Account> {
        self.find_or_add(user, self.trusts(user))
    }

    /// The account for a user's processes in containers. Root has no special powers there, and so has a second account.
    pub fn contained_account(&mut self, user: u32) -> Arc<Account> {
        self.find_or_add(user, false)
    }

    fn find_or_add(&mut self, user: u32, is_trusted: bool) -> Arc<Account> {
        self.by_user.get(&(user, is_trusted)).and_then(Weak::upgrade).unwrap_or_else(|| {
            let held_by_all = self.held_by_all.clone();
            let account = Arc::new(Account { user, is_trusted, held: Tally::default(), held_by_all });
            self.by_user.retain(|_, account| account.strong_count() != 0);
            self.by_user.insert((user, is_trusted), Arc::downgrade(&account));
            account
        })
    }

    /// Whether this user, outside any container, [is trusted](Account::is_trusted).
    pub fn trusts(&self, user: u32) -> bool {
        user == 0 || user == self.owner
    }

    /// The rules and limits that are in force.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Whether any connection may be denied.
    pub fn has_rules(&self) -> bool {
        !self.policy.rules.is_empty()
    }

    /// Whether one user may know of another's connections.
    pub fn may_see(&self, viewer: u32, owner: u32) -> bool {
        viewer == owner || self.trusts(viewer)
    }

    /// Whether the user may have this much more. A refusal is counted.
    pub fn affords(&self, account: &Account, resource: Resource, amount: u64) -> bool {
        let index = resource as usize;
        let limits = || self.policy.limits_of(account.user);
        let limit = match resource {
            Resource::Connections => limits().connections,
            Resource::Memory => limits().memory,
            Resource::Blobs => Some(if limits().memory.is_some() { 0 } else { BLOBS_OF_ONE_USER }),
            _ => None,
        };
        let held = account.held(resource) + amount;
        let free = self.capacity.0[index].checked_sub(account.held_by_all[index].load(Relaxed) + amount);
        let affords = limit.is_none_or(|limit| held <= limit)
            && free.is_some_and(|free| held <= free.saturating_mul(SHARE) || account.is_trusted);
        if !affords {
            self.refusals[index].fetch_add(1, Relaxed);
        }
        affords
    }

    /// Charges the user, if they may have this much more.
    pub fn charge(&self, account: &Arc<Account>, resource: Resource, amount: u64) -> Option<Charge> {
        self.affords(account, resource, amount).then(|| account.overdraw(resource, amount))
    }

    /// Charges for this much shared memory, and the descriptors that go with it.
    pub fn charge_shared(
        &self,
        account: &Arc<Account>,
        bytes: usize,
        descriptors: u64,
    ) -> Option<[Charge; 2]> {
        let memory = self.charge(account, Resource::Memory, bytes.next_multiple_of(4096) as u64)?;
        Some([memory, self.charge(account, Resource::Descriptors, descriptors)?])
    }

    /// How often each resource has been refused, by name.
    pub fn refusals(&self) -> impl Iterator<Item = (&'static str, u64)> {
        let counts = self.refusals.iter().map(|count| count.load(Relaxed));
        Resource::VARIANTS.iter().map(Into::into).zip(counts)
    }
}

//! The server's one store: which values are saved, and which have changed since the last commit.

use std::any::Any;
use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::rc::Weak;

use serde_json::value::RawValue;

use super::log::{self, Commit, Entry, Key, Log};
use crate::base::error::{Context, Result};
use crate::sys::table::Fixed;

/// The owner of the values that have no other.
pub const ROOT: Key = Key(0);

pub(super) trait Encode {
    fn encode(&self) -> serde_json::Result<Box<RawValue>>;
}

pub(super) struct Slot {
    pub owner: Key,
    pub kind: &'static str,
    pub value: Weak<dyn Encode>,
    pub is_in_log: bool,
}

#[derive(Default)]
pub(super) struct Store {
    /// Absent while the state is only being examined.
    log: Option<Log>,
    /// What an earlier server has saved and this one has yet to restore, by owner.
    pub found: BTreeMap<Key, Vec<(Key, Entry)>>,
    pub slots: BTreeMap<Key, Slot>,
    pub changed: BTreeSet<Key>,
    /// Descriptors that are no longer wanted, and that the log still names.
    pub closing: Vec<Box<dyn Any>>,
    last_key: u64,
}

thread_local! {
    pub(super) static STORE: RefCell<Store> = RefCell::default();
}

/// Reads what earlier servers have saved, and goes on with their log.
pub fn open(file: Fixed) -> Result<()> {
    let log = Log::resume(file, examine(file)?)?;
    STORE.with_borrow_mut(|store| store.log = Some(log));
    Ok(())
}

/// The same, but nothing will be written. Returns the log's length.
pub fn examine(file: impl AsFd) -> Result<u64> {
    let (entries, length) = log::read(file).context("read the saved state")?;
    STORE.with_borrow_mut(|store| {
        for (key, entry) in entries {
            store.last_key = store.last_key.max(key.0).max(entry.owner.0);
            store.found.entry(entry.owner).or_default().push((key, entry));
        }
    });
    Ok(length)
}

/// What nothing has restored was being made or being dropped when its server died.
pub fn forget_unclaimed() {
    STORE.with_borrow_mut(|store| {
        let unclaimed = std::mem::take(&mut store.found).into_values().flatten();
        store.changed.extend(unclaimed.map(|(key, _)| key));
    });
}

/// Saves, as one step, every change since the last commit. It must come before any effect that a
/// new server has to know of, and where the values agree with each other.
pub fn commit() {
    let closing = STORE.with_borrow_mut(|store| {
        or_abort(store.write().context("save the state"));
        std::mem::take(&mut store.closing)
    });
    drop(closing);
}

/// A server that cannot save has to make way for one that starts from what was saved.
pub fn or_abort<T>(result: Result<T>) -> T {
    result.unwrap_or_else(|error| {
        ::log::error!("{error}");
        std::process::abort()
    })
}

impl Store {
    pub fn new_key(&mut self) -> Key {
        self.last_key += 1;
        Key(self.last_key)
    }

    fn write(&mut self) -> Result<()> {
        let Some(log) = self.log.as_mut().filter(|_| !self.changed.is_empty()) else {
            return Ok(());
        };
        log.append(&encode(&mut self.slots, std::mem::take(&mut self.changed))?)?;
        if log.is_overgrown() {
            let keys = self.slots.keys().copied().collect();
            // It takes a descriptor. Without one to spare, the log grows a little longer.
            let _ = log.start_afresh(&encode(&mut self.slots, keys)?);
        }
        Ok(())
    }
}

fn encode(slots: &mut BTreeMap<Key, Slot>, keys: BTreeSet<Key>) -> Result<Commit> {
    let mut commit = Commit::new();
    for key in keys {
        let mut entry = None;
        if let Some(slot) = slots.get_mut(&key)
            && let Some(value) = slot.value.upgrade()
        {
            slot.is_in_log = true;
            entry =
                Some(Entry { owner: slot.owner, kind: slot.kind.into(), value: value.encode()? });
        }
        commit.push((key, entry));
    }
    Ok(commit)
}

//! What outlives a server: [`Saved`] values, and the [`Kept`] descriptors that they name.
//!
//! Values change freely in memory, and a [`commit`] saves all that have changed as one step. A new
//! server goes on from the last commit, as if whatever came after it had not begun.

mod kept;
mod log;
mod store;
pub mod strays;

use std::cell::{Ref, RefCell};
use std::rc::Rc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::{RawValue, to_raw_value};

pub use self::kept::Kept;
pub use self::log::{Key, memory_file, new_log};
use self::store::{Encode, STORE, Slot};
pub use self::store::{ROOT, commit, examine, forget_unclaimed, open, or_abort};
use crate::base::error::{Context, Result};

/// Its fields are a part of the saved state's format.
pub trait Savable: Serialize + DeserializeOwned + 'static {
    const KIND: &'static str;
}

/// A value that is in the saved state until it is dropped. A new server finds it by its owner,
/// which is another's [key](Self::key), or [`ROOT`].
pub struct Saved<T: Savable> {
    key: Key,
    value: Rc<RefCell<T>>,
}

impl<T: Savable> Saved<T> {
    pub fn new(owner: Key, value: T) -> Self {
        let key = STORE.with_borrow_mut(|store| store.new_key());
        let saved = Self::enrol(key, owner, value, false);
        saved.update(|_| ());
        saved
    }

    /// Those that an earlier server has saved, oldest first.
    pub fn restore_all(owner: Key) -> Result<Vec<Self>> {
        let found: Vec<_> = STORE.with_borrow_mut(|store| {
            let owned = store.found.entry(owner).or_default();
            owned.extract_if(.., |(_, entry)| entry.kind == T::KIND).collect()
        });
        let decode = |(key, entry): (Key, log::Entry)| {
            let value = serde_json::from_str(entry.value.get());
            let value = value.context(format_args!("read the saved {}", T::KIND))?;
            Ok(Self::enrol(key, owner, value, true))
        };
        found.into_iter().map(decode).collect()
    }

    /// The newest.
    pub fn restore(owner: Key) -> Result<Option<Self>> {
        Ok(Self::restore_all(owner)?.pop())
    }

    pub fn key(&self) -> Key {
        self.key
    }

    pub fn get(&self) -> Ref<'_, T> {
        self.value.borrow()
    }

    /// `change` must not commit.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        STORE.with_borrow_mut(|store| store.changed.insert(self.key));
        change(&mut self.value.borrow_mut())
    }

    fn enrol(key: Key, owner: Key, value: T, is_in_log: bool) -> Self {
        let value = Rc::new(RefCell::new(value));
        let slot = Slot { owner, kind: T::KIND, value: Rc::downgrade(&value) as _, is_in_log };
        STORE.with_borrow_mut(|store| store.slots.insert(key, slot));
        Self { key, value }
    }
}

impl<T: Savable> Drop for Saved<T> {
    fn drop(&mut self) {
        STORE.with_borrow_mut(|store| match store.slots.remove(&self.key) {
            Some(slot) if slot.is_in_log => store.changed.insert(self.key),
            _ => store.changed.remove(&self.key),
        });
    }
}

impl<T: Serialize> Encode for RefCell<T> {
    fn encode(&self) -> serde_json::Result<Box<RawValue>> {
        to_raw_value(self)
    }
}

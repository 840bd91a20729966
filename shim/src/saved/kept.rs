//! A descriptor in a saved value. The table outlives the server, so its number is all that is saved.

use std::cell::Cell;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use nix::unistd::Pid;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::store::STORE;
use super::strays;
use crate::sys::pidfd::Pidfd;

/// Once it has been saved, dropping it closes it only at the next commit. Until then a new server
/// would look for it, and must not find another file under its number.
pub struct Kept<T: 'static = OwnedFd> {
    /// Only `drop` takes it.
    inner: Option<T>,
    is_in_log: Cell<bool>,
}

impl<T> Kept<T> {
    pub fn new(inner: T) -> Self {
        Self { inner: Some(inner), is_in_log: false.into() }
    }

    fn restored(inner: T) -> Self {
        Self { inner: Some(inner), is_in_log: true.into() }
    }
}

impl<T: AsFd> Kept<T> {
    fn number_for_log(&self) -> RawFd {
        self.is_in_log.set(true);
        self.as_fd().as_raw_fd()
    }
}

impl<T> Deref for Kept<T> {
    type Target = T;

    #[allow(clippy::expect_used, reason = "only `drop` empties it")]
    fn deref(&self) -> &T {
        self.inner.as_ref().expect("open")
    }
}

impl<T: AsFd> AsFd for Kept<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.deref().as_fd()
    }
}

impl<T> Drop for Kept<T> {
    fn drop(&mut self) {
        if self.is_in_log.get() {
            STORE.with_borrow_mut(|store| store.closing.push(Box::new(self.inner.take())));
        }
    }
}

impl<T: AsFd + From<OwnedFd>> Serialize for Kept<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.number_for_log().serialize(to)
    }
}

impl<'de, T: From<OwnedFd>> Deserialize<'de> for Kept<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let fd = strays::claim(RawFd::deserialize(from)?, None).map_err(D::Error::custom)?;
        Ok(Self::restored(fd.into()))
    }
}

impl Serialize for Kept<Pidfd> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (self.number_for_log(), self.pid.as_raw()).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Kept<Pidfd> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (number, pid) = Deserialize::deserialize(from)?;
        let pid = Pid::from_raw(pid);
        let fd = strays::claim(number, Some(pid)).map_err(D::Error::custom)?;
        Ok(Self::restored(Pidfd::from_parts(pid, fd)))
    }
}

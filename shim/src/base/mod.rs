//! What every other module may use, and which uses none of them.

pub mod counters;
pub mod crash;
pub mod error;
pub mod logger;
pub mod names;

//! Removing what a task has made, knowing only its record. It works without the task's shim.

pub mod leftover;
pub mod record;
pub mod stuck;
pub mod teardown;

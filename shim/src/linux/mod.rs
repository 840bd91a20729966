//! Reading what the kernel shows: files, processes and mounts.

pub mod files;
pub mod identity;
pub mod mount_table;

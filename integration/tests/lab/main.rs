//! The shim under real containerd. `lab::test` asserts after each test that nothing is left.

mod bad_input;
mod cgroups;
mod cri;
mod defences;
mod differential;
mod docker;
mod engine;
mod faults;
mod features;
mod guest;
mod hooks;
mod hostpath;
mod kubernetes;
mod lifecycle;
mod operator;
mod packages;
mod protocol;
mod rootfs;
mod stdio;

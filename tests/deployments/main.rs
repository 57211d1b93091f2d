//! The Redis store on each kind of deployment, against real processes.

mod access;
mod cluster;
mod environment;
mod hosted;
mod leases;
mod mismatch;
mod resharding;
mod rotation;
mod sentinel;
mod support;
mod tls;

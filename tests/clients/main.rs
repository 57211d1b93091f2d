//! One suite for both adapters of HTTP clients, against a vendor on a real socket.

mod bodies;
mod pauses;
mod retries;
mod support;

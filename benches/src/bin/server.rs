//! The server of the `staying up` group. It is a process of its own so that it shares no runtime,
//! allocator or file descriptors with the load generator.

fn main() -> std::io::Result<()> {
    limiter_benches::serve(&std::env::args().nth(1).expect("the server's set-up, in JSON"))
}

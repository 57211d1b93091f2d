//! A lean HTTP/1.1 client, so that one thread can send many times what a server answers.

use std::cell::{Cell, RefCell};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;

use rustix::io::Errno;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Connections {
    KeepAlive,
    OnePerRequest,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Answered,
    Shed,
    /// The client left, or the connection broke.
    Lost,
    /// The generator had no free port or file descriptor.
    Unsent,
}

pub(super) struct Client {
    addresses: Vec<SocketAddr>,
    connections: Connections,
    opened: Cell<usize>,
    /// The connection that was used last is reused first.
    idle: RefCell<Vec<TcpStream>>,
}

impl Client {
    pub(super) fn new(addresses: &[SocketAddr], connections: Connections) -> Self {
        let addresses = addresses.to_vec();
        Self { addresses, connections, opened: Cell::new(0), idle: RefCell::default() }
    }

    /// The bytes of a request that a proxy forwards for `caller`.
    pub(super) fn request(&self, path: &str, caller: Ipv4Addr) -> Rc<[u8]> {
        let close = match self.connections {
            Connections::KeepAlive => "",
            Connections::OnePerRequest => "connection: close\r\n",
        };
        format!("GET {path} HTTP/1.1\r\nhost: bench\r\nx-forwarded-for: {caller}\r\n{close}\r\n")
            .as_bytes()
            .into()
    }

    /// Dropping the future closes its connection.
    pub(super) async fn send(&self, request: &[u8]) -> Outcome {
        match self.exchange(request).await {
            Ok(200) => Outcome::Answered,
            Ok(429 | 503) => Outcome::Shed,
            Ok(status) => panic!("a contender answered {status}"),
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL) => Outcome::Unsent,
                _ => Outcome::Lost,
            },
        }
    }

    async fn exchange(&self, request: &[u8]) -> io::Result<u16> {
        let idle = self.idle.borrow_mut().pop();
        let mut stream = match idle {
            Some(stream) => stream,
            None => {
                let opened = self.opened.replace(self.opened.get() + 1);
                TcpStream::connect(self.addresses[opened % self.addresses.len()]).await?
            }
        };
        stream.write_all(request).await?;
        let mut bytes = Vec::with_capacity(512);
        let response = loop {
            if stream.read_buf(&mut bytes).await? == 0 {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            if let Some(response) = Response::parse(&bytes) {
                break response;
            }
        };
        if self.connections == Connections::KeepAlive && !response.closes {
            self.idle.borrow_mut().push(stream);
        }
        Ok(response.status)
    }
}

#[derive(Debug, PartialEq)]
struct Response {
    status: u16,
    /// The server will close the connection.
    closes: bool,
}

impl Response {
    /// Returns `None` until the body is complete.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut headers = [httparse::EMPTY_HEADER; 16];
        let mut head = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(body) = head.parse(bytes).expect("a valid response") else {
            return None;
        };
        let header = |name: &str| {
            let header = head.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name));
            str::from_utf8(header?.value).ok()
        };
        let length = header("content-length").and_then(|length| length.parse::<usize>().ok());
        let complete = bytes.len() >= body + length.expect("a response states its length");
        let closes = header("connection") == Some("close");
        complete.then_some(Self { status: head.code?, closes })
    }
}

#[cfg(test)]
mod tests {
    use super::Response;

    #[test]
    fn a_response_is_complete_only_with_its_last_byte() {
        let bytes = b"HTTP/1.1 503 No\r\nContent-Length: 4\r\nconnection: close\r\n\r\nbusy";
        assert!((0..bytes.len()).all(|end| Response::parse(&bytes[..end]).is_none()));
        assert_eq!(Response::parse(bytes), Some(Response { status: 503, closes: true }));
    }
}

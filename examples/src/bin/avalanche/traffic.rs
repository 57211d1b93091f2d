//! Sends a plan's requests over kept-alive connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::http::{Request, StatusCode, header};
use http_body_util::BodyExt;
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use indicatif::ProgressBar;
use limiter_testkit::RedisServer;
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use crate::Result;
use crate::scenario::{Plan, Scenario};

/// At full scale.
pub(crate) const CONNECTIONS: u32 = 2_000;

pub(crate) struct Reply {
    /// It was the product or, for an unknown id, a 404.
    pub(crate) answered: bool,
    /// From when the request was due, so that time spent behind a slow one counts too.
    pub(crate) latency: Duration,
}

/// Returns when the traffic began, and every reply.
pub(crate) async fn send(
    plan: Plan,
    replicas: &[SocketAddr],
    redis: Option<&Arc<RedisServer>>,
    progress: &ProgressBar,
) -> Result<(Instant, Vec<Reply>)> {
    let connections =
        (CONNECTIONS * plan.products / Plan::FULL_SIZE).next_multiple_of(replicas.len() as u32);
    let mut senders = Vec::new();
    for address in replicas.iter().cycle().take(connections as usize) {
        senders.push(connect(*address).await?);
    }
    let expected =
        if plan.scenario == Scenario::Penetration { StatusCode::NOT_FOUND } else { StatusCode::OK };
    let (start, mut clients) = (Instant::now(), JoinSet::<Result<_>>::new());
    for (first, mut sender) in (0..).zip(senders) {
        let (redis, progress) = (redis.cloned(), progress.clone());
        clients.spawn(async move {
            let mut replies = Vec::new();
            for request in (first..plan.requests()).step_by(connections as usize) {
                let due = start + plan.due(request);
                tokio::time::sleep_until(due.into()).await;
                if let Some(redis) = redis.clone().filter(|_| plan.kills_redis_at(request)) {
                    tokio::task::spawn_blocking(move || redis.kill()).await?;
                }
                let status = get(&mut sender, plan.id(request)).await?;
                replies.push(Reply { answered: status == expected, latency: due.elapsed() });
                progress.inc(1);
            }
            Ok(replies)
        });
    }
    let replies = clients.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
    Ok((start, replies.into_iter().flatten().collect()))
}

async fn connect(address: SocketAddr) -> Result<SendRequest<String>> {
    let (sender, connection) =
        http1::handshake(TokioIo::new(TcpStream::connect(address).await?)).await?;
    tokio::spawn(connection);
    Ok(sender)
}

async fn get(sender: &mut SendRequest<String>, id: u32) -> Result<StatusCode> {
    let request = Request::get(format!("/products/{id}"))
        .header(header::HOST, "localhost")
        .body(String::new())?;
    sender.ready().await?;
    let (head, body) = sender.send_request(request).await?.into_parts();
    body.collect().await?;
    Ok(head.status)
}

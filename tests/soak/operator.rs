//! Someone who keeps changing the fleet's rules, through its files and its consoles.

use std::time::Duration;

use hyper::Request;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::load::{ABUSER, connect, exchange};
use crate::service::{Replica, TOKEN};

/// Both are out of step with the outages, so that they meet each of their phases.
const RELOAD_EVERY: Duration = Duration::from_secs(7);
const CHANGE_EVERY: Duration = Duration::from_secs(3);

/// Returns the number of reloads of the whole fleet.
pub(crate) async fn reload(
    fleet: &[Replica],
    redis_url: &str,
    end: Instant,
) -> Result<usize, Error> {
    let mut reloads = 0;
    while Instant::now() + RELOAD_EVERY < end {
        sleep(RELOAD_EVERY).await;
        fleet.iter().try_for_each(|replica| replica.reload(redis_url))?;
        reloads += 1;
    }
    Ok(reloads)
}

/// Looks at the top keys, and makes changes that loosen no bound. Every other one is undone, and the rest
/// expire. Returns their number.
pub(crate) async fn steer(fleet: &[Replica], end: Instant) -> Result<usize, Error> {
    let orders = [
        json!({ "action": "block", "who": format!("user:{ABUSER}") }),
        json!({ "action": "quota", "limit": "redis_refuse", "rate": "5/s", "burst": 5 }),
        json!({ "action": "quota", "limit": "memory", "rate": "2/s", "key": ABUSER }),
        json!({ "action": "breaker", "backend": "work", "state": "open" }),
        json!({ "action": "degrade", "route": "/leaky" }),
    ];
    let mut made = 0;
    for (replica, mut order) in fleet.iter().cycle().zip(orders.into_iter().cycle()) {
        if Instant::now() + 3 * CHANGE_EVERY > end {
            break;
        }
        (order["for"], order["yes"]) = ("4s".into(), true.into());
        let change = call(replica, "changes", &order).await?;
        if made % 7 == 0 {
            replica.gate.backend("vendor").ok_or("a backend is missing")?.pause(CHANGE_EVERY);
        }
        sleep(CHANGE_EVERY / 2).await;
        if made % 2 == 0 {
            call(replica, "undo", &json!({ "id": change["id"] })).await?;
        }
        call(replica, "top", &Value::Null).await?;
        sleep(CHANGE_EVERY / 2).await;
        made += 1;
    }
    Ok(made)
}

/// A call of the console's API, which is a GET if `body` is null.
async fn call(replica: &Replica, name: &str, body: &Value) -> Result<Value, Error> {
    let (method, body) =
        if body.is_null() { ("GET", String::new()) } else { ("POST", body.to_string()) };
    let request = Request::builder().method(method).uri(format!("/ops/api/{name}"));
    let request = request.header("authorization", format!("Bearer {TOKEN}"));
    let (status, answer) = exchange(&mut connect(replica.address).await?, request, body).await?;
    if status != 200 {
        return Err(format!("{name} answered {status}: {answer:?}").into());
    }
    Ok(serde_json::from_slice(&answer)?)
}

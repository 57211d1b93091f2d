//! The HTTP service: `GET /products/{id}` on each replica.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt, stream};
use limiter_tower::CacheError;
use tokio::net::TcpSocket;

use crate::Result;
use crate::database::{Database, Product};
use crate::plain::Plain;
use crate::protected::Protected;
use crate::scenario::Plan;
use crate::traffic::CONNECTIONS;

const SETS_AT_ONCE: usize = 256;

pub(crate) enum Defence {
    Off(Plain),
    On(Protected),
}

impl Defence {
    /// Puts the cache in the state that `plan` starts from. On Redis, one replica does it for all.
    pub(crate) async fn prepare(&self, plan: Plan, products: &[Product]) -> Result<()> {
        let cached = stream::iter((0..plan.cached()).zip(products.iter().cloned())).map(Ok);
        match self {
            Self::Off(plain) => {
                cached
                    .try_for_each_concurrent(SETS_AT_ONCE, |(id, it)| {
                        plain.set(id, it, plan.time_left())
                    })
                    .await
            }
            Self::On(Protected { cache, filter, time_left }) => {
                filter.rebuild(0..plan.products).await?;
                *time_left.lock() = plan.time_left();
                cached
                    .try_for_each_concurrent(SETS_AT_ONCE, async |(id, it)| {
                        Ok(cache.set(id, it).await?)
                    })
                    .await?;
                *time_left.lock() = Duration::MAX;
                Ok(())
            }
        }
    }
}

struct Replica {
    defence: Defence,
    database: Arc<Database>,
}

/// Serves on loopback until the runtime ends.
pub(crate) fn serve(defence: Defence, database: Arc<Database>) -> Result<SocketAddr> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let listener = socket.listen(CONNECTIONS)?;
    let address = listener.local_addr()?;
    let replica = Arc::new(Replica { defence, database });
    let app = Router::new().route("/products/{id}", get(product)).with_state(replica);
    tokio::spawn(axum::serve(listener, app.into_make_service()).into_future());
    Ok(address)
}

async fn product(State(replica): State<Arc<Replica>>, Path(id): Path<u32>) -> Response {
    let database = replica.database.clone();
    let product = match &replica.defence {
        Defence::Off(plain) => plain.product(id, database).await,
        Defence::On(Protected { cache, .. }) => {
            match cache.get_or_load(id, |id| database.product(id)).await {
                Err(CacheError::Refused(_)) => {
                    return StatusCode::SERVICE_UNAVAILABLE.into_response();
                }
                result => result.map_err(Into::into),
            }
        }
    };
    match product {
        Ok(Some(product)) => Json(product).into_response(),
        Ok(None) => StatusCode::NOT_FOUND.into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}
